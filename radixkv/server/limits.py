"""Limits on the work that one request's body asks for. They apply before SGLang reads or tokenises it."""

from dataclasses import dataclass

import orjson

from radixkv.config.json_types import JsonObject
from radixkv.server.fields import MOST_SAMPLES, MOST_SEQUENCES, RULES, check_field

PROMPT_ROUTES = (
    "/api/chat",
    "/api/generate",
    "/detokenize",
    "/generate",
    "/invocations",
    "/tokenize",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/decisions",
    "/v1/detokenize",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/rerank",
    "/v1/responses",
    "/v1/score",
    "/v1/systemone",
    "/v1/tokenize",
    "/vertex_generate",
)
MOST_PARTS = 65_536  # messages, their parts and tools
MOST_COPIED_BYTES = 2**30

_CHARACTERS_PER_TOKEN = 16  # four times as many as in prose
_LEAST_CHARACTERS = 2**19
_NESTED_PARTS = ("content", "output", "text")
# Where these stand in a message or in a part of one, no tokenizer reads them.
_NOT_TEXT = {"audio_url", "data", "encrypted_content", "file", "file_data", "image_data", "image_url"}
_NOT_TEXT |= {"images", "input_audio", "input_embeds", "input_ids", "signature", "source", "video_url"}


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    context_tokens: int
    truncates: bool = False  # SGLang cuts a long prompt, and does not refuse it

    def check_length(self, name: str, characters: int) -> None:
        most = max(_CHARACTERS_PER_TOKEN * self.context_tokens, _LEAST_CHARACTERS)
        if characters > most and not self.truncates:
            # Clients look for the last words to tell that they should shorten a conversation.
            raise ValueError(
                f"{name}: the prompt is too long; at over {most:,} characters, it exceeds "
                f"the model's maximum context length of {self.context_tokens} tokens"
            )


def check_body(body: JsonObject, model: ModelLimits) -> None:
    """Raises ValueError, which names the field and the limit, if the body asks for too much."""
    roles = {name: RULES[name].role for name in body if name in RULES}
    prompts, sizes, text = 1, {}, _TextSize()
    for name, role in roles.items():
        value = body[name]
        if role == "prompts" and isinstance(value, list) and value and not _are_ids(value):
            check_sequences(len(value), 1)
            prompts, sizes[name] = max(prompts, len(value)), max(map(text.of_prompt, value))
        elif role == "prompts" or name in ("context", "query"):  # the last two may be token ids as well
            sizes[name] = text.of_prompt(value)
        elif role == "text":
            sizes[name] = text.of(value)
        else:
            check_field(name, value, model.vocabulary)
    if sizes:
        model.check_length(max(sizes, key=sizes.__getitem__), sum(sizes.values()))
    parameters = _sampling_parameters(body)
    for name, value in (item for each in parameters[1:] for item in each.items()):
        check_field(name, value, model.vocabulary)
    for custom in (each.get("custom_params") for each in parameters):
        if isinstance(custom, dict) and any(key.startswith("__") for key in custom):
            raise ValueError("custom_params: SGLang keeps names that start with `__` for itself")
    samples = max(_count(each.get("n")) for each in parameters)
    check_sequences(prompts, samples)
    if (
        prompts * samples > 1
        and samples * sum(_copied(body[name], prompts) for name in roles) > MOST_COPIED_BYTES
    ):
        raise ValueError("the request, counted once for each of its prompts and samples, is over 1 GiB")


def check_named_cache(body: JsonObject, model: ModelLimits) -> None:
    model.check_length("contents", _TextSize().of(body))


def check_sequences(prompts: int, samples: int) -> None:
    if prompts * samples > MOST_SEQUENCES:
        raise ValueError(f"the request's prompts times its samples is over the limit of {MOST_SEQUENCES:,}")


class _TextSize:
    """Measures what a tokenizer would be given, in characters or token ids, and counts the parts."""

    def __init__(self) -> None:
        self._parts = 0

    def of_prompt(self, value: object) -> int:
        return len(value) if isinstance(value, list) and _are_ids(value) else self.of(value)

    def of(self, value: object) -> int:
        if isinstance(value, str):
            return len(value)
        if isinstance(value, list):
            self._parts += len(value)
            if self._parts > MOST_PARTS:
                raise ValueError(f"the request has more than {MOST_PARTS:,} messages, parts and tools")
            return sum(map(self.of, value))
        if isinstance(value, dict):
            return sum(
                self.of(item) if key in _NESTED_PARTS else _json_size(item)
                for key, item in value.items()
                if key not in _NOT_TEXT
            )
        return 0


def _are_ids(items: list[object]) -> bool:
    return set(map(type, items)) <= {int}


def _json_size(value: object) -> int:
    return len(value) if isinstance(value, str) else len(orjson.dumps(value))


def _copied(value: object, prompts: int) -> int:
    """The bytes of a field over all prompts. A list with an item for each prompt is shared out."""
    return _json_size(value) * (1 if isinstance(value, list) and len(value) == prompts else prompts)


def _sampling_parameters(body: JsonObject) -> list[JsonObject]:
    """The body, where most routes have them, and then each object in which another route has them."""
    vertex = body.get("parameters")
    found = (vertex if isinstance(vertex, dict) else body).get("sampling_params")
    places = [body, *(found if isinstance(found, list) else [found])]
    return [place for place in places if isinstance(place, dict)]


def _count(value: object) -> int:
    """The samples that `n` asks for. SGLang takes a number in a string too."""
    try:
        return min(max(int(float(str(value))), 1), MOST_SAMPLES)
    except (ValueError, OverflowError):
        return 1
