"""Target: the streams and events of `torch.cpu`, and `L2TransferEngine`'s copy streams.

Reason: HiCache makes CUDA calls that torch's CPU placeholders reject, and those placeholders are always
complete, which would hide a missing wait.
"""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType, plugin_hook

from radixkv.engine.cpu import streams

for _name in ("Event", "Stream", "StreamContext", "current_stream", "synchronize"):
    HookRegistry.register(f"torch.cpu.{_name}", getattr(streams, _name), HookType.REPLACE)


@plugin_hook("sglang.srt.mem_cache.l2_transfer.L2TransferEngine.__init__")
def make_copies_late(_result: None, engine: object, *args: object, **kwargs: object) -> None:
    for member in vars(engine).values():
        if isinstance(member, streams.Stream):
            member.late = True
