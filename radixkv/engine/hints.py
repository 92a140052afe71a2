"""Carries a request's metadata to the scheduler in SGLang's `kv_hints` field."""

from typing import Any

import msgspec
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope

from radixkv.core.request import RequestMeta

_PROTOCOL = "radixkv/2"


def envelope(meta: RequestMeta) -> KvHintsEnvelope:
    payload = msgspec.to_builtins(meta)
    arrival = KvHintAction(action_id="0", action_type="arrive", action_version="1", payload=payload)
    return KvHintsEnvelope(protocol_version=_PROTOCOL, message_id=meta.first_request_id, actions=[arrival])


def meta_of(req: Any) -> RequestMeta:
    """SGLang drops hints from session requests. Nothing says that one may reach a disk, so none does."""
    given = req.kv_hints
    if given is None or given.protocol_version != _PROTOCOL:
        return RequestMeta(req.rid, memory_only=True)
    return msgspec.convert(given.actions[0].payload, RequestMeta)
