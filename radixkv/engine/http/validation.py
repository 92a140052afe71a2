"""Refuses the values that SGLang would pass on to its scheduler, where they end the server for everyone.

A request is checked three times: its body as it arrives, the `GenerateReqInput` that every route makes of it,
and each prompt as it leaves for the scheduler. The types are SGLang's own, and the ranges are in
`server/fields.py`. Each check raises ValueError, which is answered with a 400.
"""

import dataclasses
from functools import cache
from importlib.metadata import version
from typing import get_args

import msgspec
import numpy as np
import orjson
from pydantic import TypeAdapter, ValidationError
from sglang.srt.managers.io_struct import GenerateReqInput, SessionParams, TokenizedGenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_exec, get_observability
from sglang.srt.sampling.sampling_params import SamplingParams

from radixkv.config.errors import quoted
from radixkv.config.json_types import JsonObject
from radixkv.server import context, limits
from radixkv.server.fields import DERIVED, RULES, TOKEN_IDS, Rule, check_field

MOST_LOGPROBS = 2**24

_SCALARS = {bool, int, float, str, type(None)}
_INTERNAL = [name for name, rule in RULES.items() if rule.role == "internal"]
# On these a client fills in a `GenerateReqInput` itself. On the others SGLang does, and sets internal fields.
_NATIVE_ROUTES = ("/generate", "/vertex_generate")
_VERTEX_INPUTS = ("text", "input_ids", "input_embeds")


def _types(struct: type[msgspec.Struct]) -> dict[str, object]:
    return {field.name: field.type for field in msgspec.structs.fields(struct) if field.name not in DERIVED}


def _is_scalar(declared: object) -> bool:
    return set(get_args(declared) or [declared]) <= _SCALARS


_SESSION_TYPES = _types(SessionParams)
# SGLang takes more than it declares for these. It checks a watermark itself.
_SAMPLING_TYPES = _types(SamplingParams) | {
    "use_remaining_context": bool,
    "stop_token_ids": list[int | None],
    "logit_bias": dict[object, float],
    "custom_params": dict,
    "watermark": object,
}
_ONE_VALUE = [name for name, declared in _types(TokenizedGenerateReqInput).items() if _is_scalar(declared)]


def _manager() -> TokenizerManager:
    from sglang.srt.entrypoints.http_server import get_global_state  # the scheduler imports this module too

    return get_global_state().tokenizer_manager


@cache
def model_limits() -> limits.ModelLimits:
    model = _manager().model_config
    vocabulary = getattr(model, "token_id_vocab_size", model.vocab_size)
    return limits.ModelLimits(vocabulary, model.context_len, _manager().allow_auto_truncate)


def check_body(path: str, body: JsonObject) -> None:
    limits.check_body(body, model_limits())
    if path == "/vertex_generate":
        _check_vertex(body)


def check_request(obj: GenerateReqInput, vocabulary: int) -> None:
    """Checks a request before SGLang has read it, and clears the fields that only SGLang may set."""
    check_field("input_ids", obj.input_ids, vocabulary, TOKEN_IDS)
    # An embedding request's body has not been checked, and SGLang tokenises it before it refuses it.
    model_limits().check_length("text", max(map(len, _each(obj.text)), default=0))
    if not isinstance(obj, GenerateReqInput):
        return
    owner = context.current.get()
    if owner is not None and owner.path in _NATIVE_ROUTES:
        _drop_internal(obj)
    if obj.custom_labels:
        allowed = get_observability().tokenizer_metrics_allowed_custom_labels or ()
        obj.custom_labels = {name: value for name, value in obj.custom_labels.items() if name in allowed}
    for name, value in vars(obj).items():
        if value is not None and name != "sampling_params":
            check_field(name, value, vocabulary)
    check_field("top_logprobs_num", obj.top_logprobs_num, vocabulary, Rule(low=0, high=vocabulary))
    if obj.session_params:
        _convert("session_params", obj.session_params, _SESSION_TYPES)
    samples = 1
    for parameters in _each(obj.sampling_params):
        _check_sampling(parameters, vocabulary)
        samples = max(samples, parameters.get("n") or 1, parameters.get("beam_width") or 1)
    prompts = obj.text or obj.input_ids or ""
    batched = isinstance(prompts, list) and isinstance(prompts[0], list | str)
    limits.check_sequences(len(prompts) if batched else 1, samples)


def check_tokenized(request: TokenizedGenerateReqInput) -> None:
    """Checks one prompt as the scheduler will get it."""
    ids, session = request.input_ids or (), request.session_params
    if not (ids or request.input_embeds or (session and session.id)):
        raise ValueError("the prompt is empty")
    for name in _ONE_VALUE:
        if isinstance(getattr(request, name), list | dict):
            raise ValueError(f"{name}: expected one value for each prompt")
    # A tokenizer may know tokens that its model lacks. Media stands in a prompt as ids of its own.
    if ids and request.mm_inputs is None and np.asarray(ids).max() >= model_limits().vocabulary:
        raise ValueError("the prompt has a token that the model lacks")
    overrides = request.positional_embed_overrides
    widths = {len(row) for row in request.input_embeds or ()}
    widths |= set() if overrides is None else {overrides.embeds.shape[-1]}
    if widths and widths != {width := _manager().model_config.hidden_size}:
        raise ValueError(f"each embedding must have {width} numbers")
    if request.sampling_params.min_p > 0 and _seeds_forbid_min_p():
        raise ValueError("min_p: this release of SGLang cannot apply it with deterministic inference")
    if request.return_logprob:
        _check_logprobs(request, len(ids))


@cache
def _seeds_forbid_min_p() -> bool:
    return version("sglang").startswith("0.") and get_exec().deterministic.enable_deterministic_inference


def _check_vertex(body: JsonObject) -> None:
    """SGLang puts these values into a `GenerateReqInput` with no check of their types."""
    instances, parameters = body.get("instances"), body.get("parameters") or {}
    if not (isinstance(instances, list) and isinstance(parameters, dict)):
        return  # its schema refuses the body
    inputs = {}
    for name in _VERTEX_INPUTS:
        given = [instance.get(name) for instance in instances if isinstance(instance, dict)]
        if given and given[0]:
            inputs[name] = given
            break
    limits.check_body(parameters | inputs, model_limits())
    try:
        _request_type().validate_json(orjson.dumps(parameters | inputs), strict=True)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None


@cache
def _request_type() -> TypeAdapter[GenerateReqInput]:
    return TypeAdapter(GenerateReqInput)


def _drop_internal(obj: GenerateReqInput) -> None:
    if any(item is not None for item in _each(obj.positional_embed_overrides)):
        raise ValueError("positional_embed_overrides: it holds tensors, which JSON cannot carry")
    obj.positional_embed_overrides = None
    for field in dataclasses.fields(obj):
        if field.name in _INTERNAL or field.name not in RULES:
            setattr(obj, field.name, field.default)


def _check_sampling(parameters: JsonObject, vocabulary: int) -> None:
    _convert("sampling_params", parameters, _SAMPLING_TYPES)
    for name, value in parameters.items():
        check_field(name, value, vocabulary)
    # Until the least number of tokens is reached, the stop ids index the logits, and rule those tokens out.
    if parameters.get("min_new_tokens"):
        rule = Rule(low=0, high=None, most_values=vocabulary // 2)
        check_field("stop_token_ids", parameters.get("stop_token_ids"), vocabulary, rule)


def _convert(place: str, values: JsonObject, types: dict[str, object]) -> None:
    """Converts each value to the type that SGLang declares for it, and never checks."""
    for name, value in values.items():
        if name not in types:
            raise ValueError(f"{place}: there is no parameter {quoted(name)}")
        if value is not None:
            try:
                values[name] = msgspec.convert(value, types[name], strict=False)
            except msgspec.ValidationError as error:
                raise ValueError(f"{name}: {error}") from None


def _check_logprobs(request: TokenizedGenerateReqInput, prompt_tokens: int) -> None:
    start, asked = request.logprob_start_len, request.sampling_params.max_new_tokens
    room = max(model_limits().context_tokens - prompt_tokens, 0)
    positions = (room if asked is None else min(asked, room)) + (prompt_tokens - start if start >= 0 else 0)
    if positions * (request.top_logprobs_num + len(request.token_ids_logprob or ())) > MOST_LOGPROBS:
        raise ValueError(
            f"the prompt could return over {MOST_LOGPROBS:,} logprobs; ask for fewer, or for fewer tokens"
        )


def _each(value: JsonObject | list[JsonObject] | None) -> list[JsonObject]:
    """The values of a field that has one for the request, or one for each of its prompts."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]
