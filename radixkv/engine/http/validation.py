"""Refuses the values that SGLang would pass on to its scheduler, where they end the server for everyone.

Each check raises ValueError, which SGLang answers with a 400.
"""

from typing import get_args

import msgspec
from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
from sglang.srt.runtime_context import get_observability
from sglang.srt.sampling.sampling_params import SamplingParams

from radixkv.config.errors import quoted
from radixkv.config.json_types import JsonObject

MOST_SAMPLES = 1024

_INT32 = range(-(2**31), 2**31)
_SCALARS = {bool, int, float, str, type(None)}
# SGLang derives these, and trusts what it finds in them.
_DERIVED = ("stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len", "is_normalized")
_SAMPLING_TYPES = {
    field.name: field.type for field in msgspec.structs.fields(SamplingParams) if field.name not in _DERIVED
}


def check_request(obj: GenerateReqInput, vocabulary: int) -> None:
    """Checks a request before SGLang has read it, and clears the fields that only SGLang may set."""
    ids = obj.input_ids or [0]
    for prompt in ids if isinstance(ids[0], list) else [ids]:
        _check_token_ids(prompt, vocabulary)
    if not isinstance(obj, GenerateReqInput):
        return
    obj.lora_id = obj.http_worker_ipc = None
    if obj.custom_labels:
        allowed = get_observability().tokenizer_metrics_allowed_custom_labels or ()
        obj.custom_labels = {name: value for name, value in obj.custom_labels.items() if name in allowed}
    if any(
        isinstance(item, dict | list | str | int | float) for item in _each(obj.positional_embed_overrides)
    ):
        raise ValueError("positional_embed_overrides: it holds tensors, which JSON cannot carry")
    _check_range("top_logprobs_num", obj.top_logprobs_num, range(vocabulary + 1))
    for name in ("logprob_start_len", "priority", "routed_experts_start_len"):
        _check_range(name, getattr(obj, name), _INT32)
    for parameters in _each(obj.sampling_params):
        if isinstance(parameters, dict):
            _check_sampling(parameters, vocabulary)


def check_tokenized(request: TokenizedGenerateReqInput) -> None:
    if not (request.input_ids or request.input_embeds or request.session_params):
        raise ValueError("the prompt is empty")


def _check_sampling(parameters: JsonObject, vocabulary: int) -> None:
    """Converts each plain value to the type that SGLang declares for it, and checks the integers' ranges."""
    for name, value in parameters.items():
        if name not in _SAMPLING_TYPES:
            raise ValueError(f"sampling_params: there is no parameter {quoted(name)}")
        declared = _SAMPLING_TYPES[name]
        if value is None or not set(get_args(declared) or [declared]) <= _SCALARS:
            continue
        try:
            parameters[name] = value = msgspec.convert(value, declared, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"{name}: {error}") from None
        if name != "sampling_seed":
            _check_range(name, value, range(1, MOST_SAMPLES + 1) if name == "n" else _INT32)
    stops = parameters.get("stop_token_ids") or []
    if not isinstance(stops, list | set) or not all(isinstance(token, int | None) for token in stops):
        raise ValueError("stop_token_ids: expected a list of token ids")
    # Until the least number of tokens is reached, the ids index the logits.
    _check_range(
        "stop_token_ids", list(stops), range(vocabulary) if parameters.get("min_new_tokens") else _INT32
    )


def _check_range(name: str, value: object, allowed: range) -> None:
    if any(isinstance(item, int) and item not in allowed for item in _each(value)):
        raise ValueError(f"{name}: must be from {allowed[0]} to {allowed[-1]}")


def _check_token_ids(ids: list[int], vocabulary: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise ValueError(f"token ids must be from 0 to {vocabulary - 1}")


def _each(value: object) -> list[object]:
    """The values of a field that has one for the request, or one for each of its prompts."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]
