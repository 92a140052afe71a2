"""Target: the set-up of the transfer engine, the counters sent with a prompt's KV, and the prefill queue.

Reason: SGLang advertises whichever address leads to the internet, and Mooncake listens on all of them. The
counters do not tell a disk from the remote tier. A request with no partner, as a pin is, would not be cached.
"""

import os
from typing import Any

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.config import runtime
from radixkv.engine.scheduler import transfer

_MOONCAKE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine.MooncakeTransferEngine"

_address = transfer.single_address(runtime.settings().host)
if _address:
    os.environ["SGLANG_HOST_IP"] = _address


@plugin_hook(f"{_MOONCAKE}.initialize")
@plugin_hook("sglang.srt.managers.scheduler.Scheduler.init_disaggregation")
def _listen_on_host_only(*_: object, **__: object) -> None:
    try:
        if _address:
            transfer.confine_listeners(_address)
    except OSError as error:
        raise runtime.refusal(f"cannot keep the KV transfer's ports to {_address}: {error}") from error


@plugin_hook("sglang.srt.disaggregation.utils.MetadataBuffers.set_buf")
def _add_tier(_: None, buffers: Any, req: Any, *args: object, **kwargs: object) -> None:
    buffers.cached_tokens[req.metadata_buffer_index][transfer.REMOTE_TOKENS_SLOT] = req.radixkv.remote_tokens


@plugin_hook("sglang.srt.disaggregation.prefill.PrefillBootstrapQueue.add", HookType.BEFORE)
def _arrive(queue: Any, req: Any, *args: object, **kwargs: object) -> None:
    transfer.paired.add(req)
    if req.bootstrap_host == FAKE_BOOTSTRAP_HOST and req.radixkv.meta.holds:
        req.skip_radix_cache_insert = False
