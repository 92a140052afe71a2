"""Odd requests for every route that takes a prompt, drawn from the fields that this SGLang release declares.

A field that names a host, a port, a URL or a path only ever gets one of the test's own `Places`.
"""

import copy
import dataclasses
import re
import typing
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pydantic

from radixkv.harness.seeded import VOCABULARY
from radixkv.server.fields import DERIVED, check_field

_CHAT = {"model": "default", "messages": [{"role": "user", "content": "the river"}]}
_SAMPLING = {"max_new_tokens": 2}
_OLLAMA = {"model": "default", "options": {"num_predict": 2}, "stream": False}
_QUESTION = {"id": "a", "type": "yes_no", "question": "green"}
# A request that each route serves. Odd values are laid over it.
PLAIN = {
    "/generate": {"input_ids": [5, 6, 7], "sampling_params": _SAMPLING},
    "/vertex_generate": {"instances": [{"text": "the river"}], "parameters": {"sampling_params": _SAMPLING}},
    "/v1/completions": {"prompt": "the river", "max_tokens": 2},
    "/v1/chat/completions": _CHAT | {"max_tokens": 2},
    "/invocations": _CHAT | {"max_tokens": 2},
    "/v1/messages": _CHAT | {"max_tokens": 2},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/responses": {"model": "default", "input": "the river", "max_output_tokens": 4},
    "/api/chat": _CHAT | _OLLAMA,
    "/api/generate": {"prompt": "the river"} | _OLLAMA,
    "/v1/score": {"query": "the", "items": [" river", " stone"], "label_token_ids": [5, 6]},
    "/v1/decisions": {"input": "the river", "questions": [_QUESTION]},
    "/v1/systemone": {
        "model": "default",
        "state": "a",
        "questions": {"a": {"type": "noul", "instructions": "b"}},
    },
    "/v1/rerank": {"query": "the", "documents": ["river"]},
    "/tokenize": {"prompt": "the river"},
    "/v1/tokenize": _CHAT,
    "/detokenize": {"tokens": [5, 6]},
    "/v1/detokenize": {"tokens": [[5, 6]]},
}
_OLLAMA_OPTIONS = ("temperature", "top_p", "top_k", "num_predict", "stop", "presence_penalty", "seed")

_INTEGERS = [
    0,
    -1,
    1,
    2,
    3,
    -2,
    17,
    VOCABULARY - 1,
    VOCABULARY,
    2**31 - 1,
    2**31,
    -(2**31),
    2**63 - 1,
    2**64 - 1,
]
_FLOATS = [0.0, 1.0, 0.5, 2.0, -2.0, 1e-6, 1e-45, 1e-320, 1e6, 1e30, -1e30, 1e39, -1e308, "inf", "nan"]
_STRINGS = ["", " ", "x", "\0", "é\n🙂", "(", "[]", "{}", "5", "a:b", "<|end|>", "HEALTH_CHECK", "a" * 600]
_STRINGS += ["the"] * 3
_GRAMMARS = ["a", "a+", "(a*)*b", "root ::= root", 'root ::= "a"', '{"$ref": "#"}', '{"type": "null"}']
_ANYTHING = [None, True, False, [], {}, [[]], [None], [{}], {"a": 1}, {"a": {"b": []}}, [0], ["x"], [[1], 2]]
_NAMES_A_PLACE = re.compile(r"url|uri|path|host|file|image|video|audio|ipc|source|connector|handoff")


class Places(NamedTuple):
    port: int  # of a mock server on 127.0.0.1
    strings: list[str]  # its URLs, files that the test wrote, and inline data


def body_type(path):
    """The class into which SGLang parses a route's body."""
    from sglang.srt.entrypoints.http_server import app

    path = "/v1/chat/completions" if path == "/invocations" else path  # SGLang 1.0 chooses by the body's keys
    route = next(route for route in app.routes if getattr(route, "path", "") == path)
    return next(iter(typing.get_type_hints(route.endpoint).values()))


def fields_of(declared):
    """The fields of a class that SGLang declares, with their types; none for any other type."""
    if not isinstance(declared, type) or typing.get_origin(declared):
        return {}
    if issubclass(declared, pydantic.BaseModel):
        return {field.alias or name: field.annotation for name, field in declared.model_fields.items()}
    if issubclass(declared, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(declared)}
    if dataclasses.is_dataclass(declared):
        return {field.name: field.type for field in dataclasses.fields(declared)}
    return {}


def declared_fields(path):
    """Each field of a route, as the keys that lead to it, with its type."""
    from sglang.srt.managers.io_struct import GenerateReqInput, SessionParams
    from sglang.srt.sampling.sampling_params import SamplingParams

    fields = {(name,): declared for name, declared in fields_of(body_type(path)).items()}
    sampling = {name: kind for name, kind in fields_of(SamplingParams).items() if name not in DERIVED}
    inside = {
        "/generate": {("sampling_params",): sampling, ("session_params",): fields_of(SessionParams)},
        "/vertex_generate": {
            ("parameters",): fields_of(GenerateReqInput),
            ("parameters", "sampling_params"): sampling,
        },
    }.get(path, {})
    for keys, held in inside.items():
        fields |= {(*keys, name): declared for name, declared in held.items()}
    return fields


class Drawer:
    def __init__(self, random, places):
        self._random, self._places = random, places

    def requests(self, path):
        """One request for each field of the route. It sets that field, and now and then a few others."""
        random, fields = self._random, declared_fields(path)
        if path.startswith("/api/"):
            fields |= {("options", name): object for name in _OLLAMA_OPTIONS}
        for keys in fields:
            body = copy.deepcopy(PLAIN[path])
            self._vary(body, path, fields)
            for chosen in [*random.sample(list(fields), random.choice([0, 0, 1, 2])), keys]:
                _put(body, chosen, self._draw(fields[chosen], chosen[-1]))
            if isinstance(holder := body.get("parameters") or body, dict) and "bootstrap_host" in holder:
                holder["bootstrap_port"] = self._places.port  # or the host would get SGLang's default
            yield self._confined(body)

    def _vary(self, body, path, fields):
        """Takes the request down one of the paths on which more of its fields are read."""
        chance = self._random.random
        for name in ("stream", "return_logprob", "logprobs"):
            if (name,) in fields and chance() < 0.4:
                body[name] = 1 if fields[name,] == int | None else True
        if path == "/generate" and chance() < 0.3:
            body["input_ids"] = [[5, 6, 7], [8]]
        if path == "/generate" and chance() < 0.5:
            body["logprob_start_len"] = 0
            body["sampling_params"] |= self._random.choice([{"max_new_tokens": 0}, {"n": 2}, {"regex": "a+"}])

    def _draw(self, declared, name):
        """Mostly a value within the field's rule, since only those can reach the scheduler."""
        for _ in range(self._random.choice([1, 6, 6])):
            value = self._value(declared, name)
            with suppress(ValueError):
                check_field(name, value, VOCABULARY)
                break
        return value

    def _value(self, declared, name, depth=0):
        """Mostly a value of the declared type, since SGLang's schemas stop most others."""
        random, origin, arguments = self._random, typing.get_origin(declared), typing.get_args(declared)
        if declared in (typing.Any, object) or depth > 6 or random.random() < (0.02 if depth else 0.1):
            return random.choice(random.choice([_ANYTHING, _INTEGERS, _FLOATS, _STRINGS]))
        if origin is typing.Literal:
            return random.choice(arguments)
        if origin is typing.Annotated:
            return self._value(arguments[0], name, depth)
        if origin in (list, set):
            return [self._value(arguments[0], name, depth + 1) for _ in range(random.choice([0, 1, 1, 2, 3]))]
        if dict in (origin, declared):
            keys = random.sample(["5", "-1", "type", "id", "format", "thinking_budget", "enabled", ""], 2)
            return {key: self._value(arguments[1] if arguments else object, name, depth + 1) for key in keys}
        if arguments:
            options = [option for option in arguments if option is not type(None)]
            return self._value(random.choice(options), name, depth + 1)
        if held := fields_of(declared):
            kept = [key for key in held if _is_required(declared, key) or random.random() < 0.4]
            return {key: self._value(held[key], key, depth + 1) for key in kept}
        if declared is str and name in ("regex", "ebnf", "json_schema", "structural_tag", "stop_regex"):
            return random.choice(_GRAMMARS + _STRINGS[:7])
        odd = {bool: [True, True, False], int: _INTEGERS, float: _FLOATS, str: _STRINGS}
        return random.choice(odd.get(declared, _ANYTHING))

    def _confined(self, value, name="", names_a_place=False):
        """The value with one of the test's own places wherever it could be taken for a place."""
        if isinstance(value, dict):
            return {
                key: self._confined(item, key, names_a_place or bool(_NAMES_A_PLACE.search(key)))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._confined(item, name, names_a_place) for item in value]
        if name.endswith("_port") and value is not None:
            return self._random.choice([self._places.port, -1, 2**31])
        if name.endswith("_host") and value is not None:
            return "127.0.0.1"
        if names_a_place and isinstance(value, str) and name not in ("type", "detail", "format"):
            return self._random.choice(self._places.strings)
        return value


def _put(body, keys, value):
    for key in keys[:-1]:
        body[key] = dict(body[key]) if isinstance(body.get(key), dict) else {}
        body = body[key]
    body[keys[-1]] = value


def _is_required(declared, key):
    field = getattr(declared, "model_fields", {}).get(key)
    return field is None or field.is_required() or key == "type"
