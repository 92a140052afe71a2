"""What passes between an HTTP request and the scheduler: stamps go out, and token counts come back.

Stamping is never guarded. A request that cannot be kept to its namespace, or to memory, must fail.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from sglang.srt.managers.io_struct import (
    BatchTokenizedGenerateReqInput,
    GenerateReqInput,
    TokenizedGenerateReqInput,
)
from sglang.srt.managers.tokenizer_manager import ServerStatus

from radixkv.core.request import RequestMeta
from radixkv.engine import hints
from radixkv.server import context, prompt_cache, state
from radixkv.server.context import PromptState, RequestContext
from radixkv.tenancy.isolation import extra_key_for, request_id_prefix

Outputs = AsyncGenerator[Any, None]

# With these a client names state that the engine shares among all requests.
_SHARED_NAMES = ("session_id", "mm_hashes", "mm_content_hashes", "kv_hints")


class _Call:
    """One `generate_request`: its leads are dispatched first, then the samples of each prompt in turn."""

    def __init__(self, owner: RequestContext, obj: Any) -> None:
        self.owner, self._obj = owner, obj
        self.by_rid: dict[str, PromptState] = {}
        self._prompts: list[PromptState] = []
        self._samples = 0

    def add(self, request: Any) -> PromptState:
        n = getattr(self._obj, "parallel_sample_num", 1)
        if n > 1 and len(self._prompts) == self._obj.batch_size:
            prompt = self._prompts[self._samples // n]
            self._samples += 1
        else:
            prompt = PromptState(
                self.owner, request.rid, len(request.input_ids or request.input_embeds or ())
            )
            self._prompts.append(prompt)
            self.owner.prompts.append(prompt)
        prompt.rids.append(request.rid)
        self.by_rid[request.rid] = prompt
        self.owner.unfinished += 1
        return prompt


_call: ContextVar[_Call | None] = ContextVar("radixkv_call", default=None)


async def generating(outputs: Outputs, manager: Any, obj: Any) -> AsyncIterator[Any]:
    """Health checks have no exchange, and SGLang's warm-up is not traffic. Neither gets a call."""
    owner, warming_up = context.current.get(), manager.server_status == ServerStatus.Starting
    if owner is not None and (owner.tenant is not None or state.current.settings.kv_cache.mode == "prod"):
        _check_token_ids(obj, manager.model_config)
    prefix = "" if owner is None else _confine(owner, obj)
    _call.set(None if owner is None or (warming_up and owner.tenant is None) else _Call(owner, obj))
    async with aclosing(outputs):
        async for output in outputs:
            if prefix:
                for item in output if isinstance(output, list) else [output]:
                    item["meta_info"]["id"] = item["meta_info"]["id"].removeprefix(prefix)
            yield output


def _confine(owner: RequestContext, obj: Any) -> str:
    """Returns what was put before the client's request ids. SGLang answers a ValueError with a 400."""
    if owner.tenant is None and not owner.memory_only:
        return ""
    if not isinstance(obj, GenerateReqInput):
        raise ValueError("embedding requests cannot be kept to a tenant or to memory")
    if obj.session_params:
        raise ValueError("session_params cannot be used by a tenant, nor in a memory-only request")
    if owner.tenant is None:
        return ""
    for name in _SHARED_NAMES:
        setattr(obj, name, None)
    if obj.rid is None:
        return ""
    prefix = request_id_prefix(owner.tenant)
    obj.rid = [f"{prefix}{rid}" for rid in obj.rid] if isinstance(obj.rid, list) else f"{prefix}{obj.rid}"
    return prefix


def _check_token_ids(obj: Any, model: Any) -> None:
    """SGLang passes any id to the model, where one out of range ends the server for everyone."""
    ids, vocabulary = obj.input_ids or [0], getattr(model, "token_id_vocab_size", model.vocab_size)
    for prompt in ids if isinstance(ids[0], list) else [ids]:
        if prompt and not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise ValueError(f"token ids must be from 0 to {vocabulary - 1}")


def dispatching(message: Any) -> None:
    if isinstance(message, BatchTokenizedGenerateReqInput):
        for request in message.batch:
            _attach_metadata(request)
    elif isinstance(message, TokenizedGenerateReqInput):
        _attach_metadata(message)


def _attach_metadata(request: Any) -> None:
    server, owner, call = state.current, context.current.get(), _call.get()
    if server.settings.tenants:
        request.extra_key = (extra_key_for(owner.namespace, request.extra_key) or None) if owner else None
    prompt = call and call.add(request)
    if prompt and server.observer is not None:
        server.observer.expect(prompt, request.rid)
    if server.settings.kv_cache.mode != "prod":
        return
    lead, claim = prompt.first_request_id if prompt else request.rid, None
    if prompt and lead == request.rid:
        claim = prompt.claim = server.guard(prompt_cache.claim, owner, prompt, request)
    meta = RequestMeta(
        lead,
        time.time(),
        namespace=owner.namespace if owner else "",
        memory_only=owner.memory_only if owner else False,
        holds=tuple(claim.holds) if claim else (),
    )
    request.kv_hints = hints.envelope(meta)  # a client's own hints are never passed on


def counted(outputs: Outputs, rid: str) -> Outputs:
    """The outputs of one scheduler request. A lead's go no further than SGLang's batch handler."""
    call = _call.get()
    return _counted(outputs, call.by_rid[rid], rid) if call and rid in call.by_rid else outputs


async def _counted(outputs: Outputs, prompt: PromptState, rid: str) -> Outputs:
    async with aclosing(outputs):
        async for output in outputs:
            _count(prompt, rid, output["meta_info"])
            yield output


def _count(prompt: PromptState, rid: str, meta: dict[str, Any]) -> None:
    owner, reason, generated = prompt.request, meta.get("finish_reason"), meta.get("completion_tokens", 0)
    # An abort with a status is the scheduler's refusal, and one with no output came while the request waited.
    if reason is None or reason["type"] != "abort" or (generated and not reason.get("status_code")):
        prompt.generated_tokens[rid] = generated
        # The first count stands: a sample hits what its lead has just computed, and so would a restart.
        if prompt.cached_tokens is None:
            prompt.tokens = meta.get("prompt_tokens", prompt.tokens)
            prompt.cached_tokens = meta.get("cached_tokens", 0)
            prompt.cached_details = meta.get("cached_tokens_details")
    if prompt.cached_tokens is not None:
        usage = prompt.usage
        meta["cached_tokens"], meta["cache_write_tokens"] = usage.read_tokens, usage.written_tokens
        if "cached_tokens_details" in meta:
            meta["cached_tokens_details"] = prompt.cached_details
    if reason is not None:
        owner.unfinished -= 1
        owner.finish_reason = "abort" if owner.finish_reason == "abort" else reason["type"]
    if owner.closed:  # a background response outlives its HTTP request
        state.current.billing.note(owner)
