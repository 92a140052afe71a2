"""What passes between an HTTP request and the scheduler: metadata goes out, and token counts come back.

Attaching metadata is never guarded. A request that cannot be kept to its namespace, or to memory, must fail.
"""

import time
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from contextvars import ContextVar

from sglang.srt.managers.io_struct import (
    BatchTokenizedGenerateReqInput,
    GenerateReqInput,
    TokenizedGenerateReqInput,
)
from sglang.srt.managers.tokenizer_manager import ServerStatus, TokenizerManager

from radixkv.config.json_types import JsonObject
from radixkv.core.request import HoldRequest, RequestMeta
from radixkv.engine import hints
from radixkv.engine.http import media, quality, refusals, validation
from radixkv.server import context
from radixkv.server.context import PromptState, RequestContext
from radixkv.server.port import TokenizedPrompt
from radixkv.server.prompt_cache.service import PromptCache
from radixkv.server.state import ServerState
from radixkv.tenancy.isolation import extra_key_for, request_id_prefix

Outputs = AsyncGenerator[JsonObject, None]

# With these a client names state that the engine shares among all requests.
_SHARED_NAMES = ("session_id", "kv_hints")


class _Call:
    """One `generate_request`. With `n` above 1, all prompts are dispatched once, and then their samples."""

    def __init__(self, owner: RequestContext, obj: GenerateReqInput) -> None:
        self.owner, self.obj = owner, obj
        self.by_rid: dict[str, PromptState] = {}
        self._prompts: list[PromptState] = []
        self._samples = 0

    def add(self, request: TokenizedGenerateReqInput) -> PromptState:
        """Returns the prompt that a scheduler request belongs to."""
        n = getattr(self.obj, "parallel_sample_num", 1)
        if n > 1 and len(self._prompts) == self.obj.batch_size:
            prompt = self._prompts[self._samples // n]
            self._samples += 1
        else:
            tokens = len(request.input_ids or request.input_embeds or ())
            prompt = PromptState(self.owner, request.rid, tokens, group=request.routed_dp_rank)
            self._prompts.append(prompt)
            self.owner.prompts.append(prompt)
        prompt.rids.append(request.rid)
        self.by_rid[request.rid] = prompt
        self.owner.unfinished += 1
        return prompt


_call: ContextVar[_Call | None] = ContextVar("radixkv_call", default=None)


class Dispatcher:
    def __init__(self, server: ServerState, prompt_cache: PromptCache) -> None:
        self.server, self._prompt_cache = server, prompt_cache
        self._prod = server.settings.kv_cache.mode == "prod"
        self._checks = server.observer is not None or bool(server.settings.tenants)

    async def generating(
        self, outputs: AsyncGenerator, manager: TokenizerManager, obj: GenerateReqInput
    ) -> AsyncIterator[object]:
        """Wraps one `generate_request`. Health checks and SGLang's warm-up pass through uncounted."""
        owner, warming_up = context.current.get(), manager.server_status == ServerStatus.Starting
        if owner is not None and self._checks:
            model = manager.model_config
            validation.check_request(obj, getattr(model, "token_id_vocab_size", model.vocab_size))
            outputs = refusals.blaming_the_request(outputs)
        if owner is not None and (owner.tenant is not None or self._prod):
            media.drop_client_hashes(obj)
        prefix = "" if owner is None else _confine(owner, obj)
        call = None if owner is None or (warming_up and owner.tenant is None) else _Call(owner, obj)
        _call.set(call)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if prefix:
                        for item in output if isinstance(output, list) else [output]:
                            item["meta_info"]["id"] = item["meta_info"]["id"].removeprefix(prefix)
                    yield output
        finally:
            if call is not None and self.server.placement is not None:
                for rid, prompt in call.by_rid.items():
                    self.server.placement.end(rid, computed=prompt.cached_tokens is not None)

    def dispatching(self, message: object) -> None:
        """Completes each request in a message that is about to be sent to the scheduler."""
        for request in generate_requests(message):
            self._complete(request)

    def counted(self, outputs: Outputs, rid: str) -> Outputs:
        """Wraps the outputs of one scheduler request, so that their tokens are counted."""
        call = _call.get()
        return self._counted(outputs, call.by_rid[rid], rid) if call and rid in call.by_rid else outputs

    def _complete(self, request: TokenizedGenerateReqInput) -> None:
        server, owner, call = self.server, context.current.get(), _call.get()
        if self._checks:
            validation.check_tokenized(request)
        if server.settings.tenants:
            request.extra_key = (extra_key_for(owner.namespace, request.extra_key) or None) if owner else None
        meta = RequestMeta(request.rid, time.time()) if owner is None else self._meta(owner, request.rid)
        if call is not None:
            prompt = call.add(request)
            if server.observer is not None:
                server.observer.expect(prompt, request.rid)
            if self._prod:
                meta = self._place_and_claim(call, prompt, request)
        if self._prod:
            if quality.current is not None:
                meta = quality.current.dispatching(request, owner, meta)
            request.kv_hints = hints.envelope(meta)  # a client's own hints are never passed on

    def _place_and_claim(
        self, call: _Call, prompt: PromptState, request: TokenizedGenerateReqInput
    ) -> RequestMeta:
        """Chooses the request's group and claims its holds. A prompt's samples follow its first request."""
        server, owner, tokenized = self.server, call.owner, _tokenized(request, call.obj)
        if server.placement is not None and (
            (group := server.guard(server.placement.place, tokenized, prompt.group)) is not None
        ):
            request.routed_dp_rank = prompt.group = group
        claim = None
        if request.rid == prompt.first_request_id:
            claim = prompt.claim = server.guard(self._prompt_cache.claim, owner, tokenized)
            # The engine cannot always take a resume point where one is asked for.
            prompt.read_promised = not server.layout.point_bytes
        return self._meta(owner, prompt.first_request_id, tuple(claim.holds) if claim else ())

    def _meta(self, owner: RequestContext, rid: str, holds: tuple[HoldRequest, ...] = ()) -> RequestMeta:
        name = owner.tenant or ""
        weight = tenant.weight if (tenant := self.server.settings.tenants.get(name)) else 1.0
        return RequestMeta(
            rid, time.time(), owner.namespace, owner.memory_only, holds, tenant=name, weight=weight
        )

    async def _counted(self, outputs: Outputs, prompt: PromptState, rid: str) -> Outputs:
        async with aclosing(outputs):
            async for output in outputs:
                _count(prompt, rid, output["meta_info"])
                if prompt.request.closed:  # a background response outlives its HTTP request
                    self.server.billing.note(prompt.request)
                yield output


def generate_requests(message: object) -> Iterator[TokenizedGenerateReqInput]:
    """The requests for generation in a message to the scheduler, which may be a batch or something else."""
    for request in message.batch if isinstance(message, BatchTokenizedGenerateReqInput) else [message]:
        if isinstance(request, TokenizedGenerateReqInput):
            yield request


def _tokenized(request: TokenizedGenerateReqInput, obj: GenerateReqInput) -> TokenizedPrompt:
    ids = request.input_ids or array("q")
    text_tokens, first_media = len(ids), b""
    if request.input_embeds or request.session_params or request.positional_embed_overrides is not None:
        text_tokens = 0
    elif request.mm_inputs is not None and request.mm_inputs.mm_items:
        text_tokens, first_media = media.first_offset(request), media.first_digest(obj)
    return TokenizedPrompt(
        request.rid, ids, text_tokens, request.extra_key, request.cache_salt, request.lora_id, first_media
    )


def _confine(owner: RequestContext, obj: GenerateReqInput) -> str:
    """Keeps a request to its tenant, or to memory, and returns what it put before the client's ids.

    Raises ValueError, which SGLang answers with a 400.
    """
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


def _count(prompt: PromptState, rid: str, meta: JsonObject) -> None:
    """Takes an output's token counts into `prompt`, and puts the billed ones in their place."""
    owner, reason, generated = prompt.request, meta.get("finish_reason"), meta.get("completion_tokens", 0)
    # An abort with a status is the scheduler's refusal, and one with no output came while the request waited.
    if reason is None or reason["type"] != "abort" or (generated and not reason.get("status_code")):
        prompt.generated_tokens[rid] = generated
        # The first count stands, since a sample or a restarted request hits what the first has just computed.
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


current: Dispatcher  # for the patches, in the HTTP process
