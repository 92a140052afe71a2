"""Target: `torch.cuda.synchronize`.

Reason: sleep and wake call it whatever the device, which would end a server that has no GPU.
"""

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.cpu import streams

plugin_hook("torch.cuda.synchronize", HookType.REPLACE)(streams.synchronize)
