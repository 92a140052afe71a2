"""The quality score's dealings with SGLang: what a sampled request chose, and its cold prefill."""

import secrets
from typing import Any

from msgspec.structs import replace
from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.datastructures import State

from radixkv.core import packing
from radixkv.core.request import RequestMeta
from radixkv.server.context import RequestContext
from radixkv.server.quality import MOST_SCORED_TOKENS, QualityScorer, Sample
from radixkv.server.state import ServerState

# A prefill cannot repeat what these do to the logits.
_RESHAPING = (
    "frequency_penalty presence_penalty min_new_tokens logit_bias json_schema regex ebnf structural_tag"
    " beam_width watermark"
)


class SglangQuality:
    """Implements `server.quality.ColdPrefill`."""

    def __init__(self, state: State, server: ServerState) -> None:
        """`state` is the app's, which SGLang fills in as it starts."""
        self._state, self._guard, self._scorer = state, server.guard, QualityScorer(server, self)
        # Some kinds of speculation refuse a request that asks for logprobs.
        self._has_logprobs = not server.settings.sglang.get("speculative-algorithm")
        self._rid: str | None = None  # of the cold prefill under way
        self._interrupted = False

    @property
    def _manager(self) -> TokenizerManager:
        return self._state.openai_serving_chat.tokenizer_manager

    @property
    def is_idle(self) -> bool:
        return not self._manager.rid_to_state and not self._manager.is_pause

    def dispatching(
        self, request: TokenizedGenerateReqInput, owner: RequestContext | None, meta: RequestMeta
    ) -> RequestMeta:
        """Sees each request on its way to the scheduler, and returns the metadata to send with it."""
        if request.rid == self._rid:
            return replace(meta, memory_only=True, uncached=True)
        if owner is not None:  # a health check has none
            self._guard(self._arrived, request, owner)
        return meta

    def received(self, outputs: object) -> None:
        """Sees each batch of the schedulers' outputs."""
        if self._scorer.running:
            self._guard(self._note_likeliest, outputs)

    def _arrived(self, request: TokenizedGenerateReqInput, owner: RequestContext) -> None:
        self.interrupt()
        self._scorer.running.pop(request.rid, None)  # a client may use an id again
        is_greedy = request.sampling_params.top_k == 1
        if self._scorer.draws(owner) and _is_comparable(request) and (is_greedy or self._has_logprobs):
            answer = self._manager.rid_to_state[request.rid].output_ids
            if not is_greedy:
                _ask_for_likeliest(request)
            sample = Sample(request.input_ids, answer, answer if is_greedy else [], request.lora_id)
            self._scorer.follow(request.rid, owner, sample)

    def _note_likeliest(self, outputs: Any) -> None:
        running = self._scorer.running
        for rid, positions in zip(outputs.rids, outputs.output_top_logprobs_idx or (), strict=False):
            if (sample := running.get(rid)) and sample.likeliest is not sample.answer:
                sample.likeliest += [top[0] for top in positions]

    async def likeliest(self, sample: Sample) -> list[int] | None:
        manager, prompt_tokens = self._manager, len(sample.prompt)
        answer = sample.answer[
            : max(min(MOST_SCORED_TOKENS, manager.max_req_input_len - 1 - prompt_tokens), 0)
        ]
        adapters = manager.lora_registry.get_all_adapters() if sample.adapter else {}
        adapter = next((name for name, ref in adapters.items() if ref.lora_id == sample.adapter), None)
        if not answer or (sample.adapter and adapter is None):
            return []
        self._rid, self._interrupted = secrets.token_hex(16), False
        request = GenerateReqInput(
            rid=self._rid,
            input_ids=[*sample.prompt, *answer],
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=prompt_tokens - 1,
            top_logprobs_num=1,
            lora_path=adapter,
            cache_salt=secrets.token_hex(16),
            log_metrics=False,
            no_logs=True,
        )
        try:
            outputs = [output async for output in manager.generate_request(request)]
        except Exception:
            if not self._interrupted:
                raise
        finally:
            self._rid = None
        if self._interrupted:
            return None
        return [top[0][1] for top in outputs[-1]["meta_info"]["input_top_logprobs"][-len(answer) :]]

    def interrupt(self) -> None:
        if self._rid is not None and not self._interrupted:
            self._interrupted = True
            self._manager.abort_request(self._rid)


def _is_comparable(request: TokenizedGenerateReqInput) -> bool:
    """Whether the answer follows from the prompt's tokens and the model's own logits alone."""
    sampling = request.sampling_params
    return not (
        sampling.repetition_penalty != 1
        or any(getattr(sampling, name, None) for name in _RESHAPING.split())
        or request.custom_logit_processor
        or request.session_params
        or any(part is not None for part in (request.input_embeds, request.positional_embed_overrides))
        or (request.mm_inputs is not None and request.mm_inputs.mm_items)
    )


def _ask_for_likeliest(request: TokenizedGenerateReqInput) -> None:
    """The client sees nothing of this, since its response follows what it asked for itself."""
    if not request.return_logprob:
        request.return_logprob, request.logprob_start_len, request.token_ids_logprob = True, -1, None
        request.top_logprobs_num = 0
    request.top_logprobs_num = max(request.top_logprobs_num or 0, 1)


current: SglangQuality | None = None  # in the HTTP process, if answers are scored


def install(state: State, server: ServerState) -> None:
    global current
    if packing.is_scored(server.settings.kv_cache):
        current = SglangQuality(state, server)
