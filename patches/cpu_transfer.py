"""Target: `MooncakeKVSender`.

Reason: it takes its page numbers through pinned memory and a CUDA event, unless it says that it cannot.
"""

import os
from typing import TYPE_CHECKING

from sglang.srt.plugins.hook_registry import plugin_hook

if TYPE_CHECKING:
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

os.environ.setdefault("MOONCAKE_PROTOCOL", "tcp")


@plugin_hook("sglang.srt.disaggregation.mooncake.conn.MooncakeKVSender.__init__")
def _plain_indices(_: None, sender: "MooncakeKVSender", *args: object, **kwargs: object) -> None:
    sender.supports_host_tensor_indices = False
