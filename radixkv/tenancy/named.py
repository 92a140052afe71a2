"""Named caches as Gemini's `cachedContents` describes them, and how a request that names one is completed."""

import math
import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

import msgspec
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, JsonValue, model_validator
from pydantic.alias_generators import to_camel

from radixkv.config.json_types import JsonObject

PREFIX = "cachedContents/"
ROUTES = ("/v1/cachedContents", "/v1beta/cachedContents")
MOST_CACHES = 256  # of a tenant
MOST_BYTES = 4 * 2**20
MOST_TENANT_BYTES = 64 * 2**20
DEFAULT_TTL_S = 3600
LONGEST_TTL_S = 30 * 86_400


class _Resource(BaseModel):
    """Google's APIs take each field in camel case or in snake case."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, populate_by_name=True)


class _Part(_Resource):
    text: str


class _Content(_Resource):
    role: Literal["user", "model", "system"] | None = None
    parts: list[_Part] = Field(min_length=1)

    def message(self, role: str) -> dict[str, str]:
        return {"role": role, "content": "\n".join(part.text for part in self.parts)}


class _Function(_Resource):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, JsonValue] | None = None
    parameters_json_schema: dict[str, JsonValue] | None = None

    def declared(self) -> JsonObject:
        """The tool with the keys that SGLang gives it on /v1/messages, so all APIs render it alike."""
        schema = {"type": "object", **(self.parameters_json_schema or _json_schema(self.parameters or {}))}
        return {"name": self.name, "description": self.description, "parameters": schema, "strict": False}


class _Tool(_Resource):
    function_declarations: list[_Function]


class Expiry(_Resource):
    ttl: str | None = None
    expire_time: AwareDatetime | None = None

    def at_s(self, now_s: float) -> float:
        """The time at which the cache expires. Raises ValueError."""
        if self.ttl is not None and self.expire_time is not None:
            raise ValueError("give ttl or expireTime, not both")
        if self.ttl is not None and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,9})?s", self.ttl):
            raise ValueError('ttl: expected seconds, such as "300s"')
        life_s = float(self.ttl[:-1]) if self.ttl else DEFAULT_TTL_S
        if self.expire_time is not None:
            life_s = self.expire_time.timestamp() - now_s
        if not 0 < life_s <= LONGEST_TTL_S:
            raise ValueError(f"the expiry must lie in the next {LONGEST_TTL_S // 86_400} days")
        return now_s + life_s


class Creation(Expiry):
    model: Annotated[str, Field(min_length=1, max_length=1024)]
    display_name: Annotated[str, Field(max_length=128)] = ""
    system_instruction: _Content | None = None
    contents: list[_Content] = []
    tools: list[_Tool] = []

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not (self.system_instruction or self.contents or self.tools):
            raise ValueError("give systemInstruction, contents or tools")
        if any(content.role == "system" for content in self.contents):
            raise ValueError('contents: a role is "user" or "model"; the rest goes in systemInstruction')
        return self

    def messages(self) -> list[dict[str, str]]:
        system = [self.system_instruction.message("system")] if self.system_instruction else []
        return system + [
            item.message("assistant" if item.role == "model" else "user") for item in self.contents
        ]

    def functions(self) -> list[JsonObject]:
        return [function.declared() for tool in self.tools for function in tool.function_declarations]


class NamedCache(msgspec.Struct):
    """A named cache, as it is stored."""

    name: str
    tenant: str | None
    model: str
    display_name: str
    messages: list[dict[str, str]]
    functions: list[JsonObject]
    size_bytes: int
    memory_only: bool
    created_s: float
    updated_s: float
    expires_s: float
    metered_s: float  # storage is in the ledger up to this time
    tokens: int = 0
    maker: str = ""  # the replica that bills its storage; if empty, the one that has it

    def resource(self) -> JsonObject:
        times_s = {"createTime": self.created_s, "updateTime": self.updated_s, "expireTime": self.expires_s}
        return {
            "name": self.name,
            "model": self.model,
            "displayName": self.display_name,
            **{
                key: f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
                for key, at_s in times_s.items()
            },
            "usageMetadata": {"totalTokenCount": self.tokens},
        }

    def chat_tools(self) -> list[JsonObject]:
        return [{"type": "function", "function": function} for function in self.functions]

    def completed(self, body: JsonObject, api: str) -> JsonObject:
        """The request as if it had begun with this content. Raises ValueError."""
        turns_key = "input" if api == "responses" else "messages"
        turns, messages = body.get(turns_key), self.messages
        if api == "responses" and isinstance(turns, str):
            turns = [{"role": "user", "content": turns}]
        if not isinstance(turns, list) or not turns:
            raise ValueError(f"{turns_key}: expected at least one message")
        taken = [key for key in ("system", "instructions", "tools", "previous_response_id") if body.get(key)]
        if isinstance(turns[0], dict) and turns[0].get("role") in ("system", "developer"):
            taken.append("a system message")
        if taken:
            raise ValueError(
                f"cached_content: the cache begins the prompt, so {taken[0]} cannot come with it"
            )

        body = {key: value for key, value in body.items() if key not in _NAMING_KEYS}
        tools = self.chat_tools()
        if api == "responses":
            tools = [{"type": "function", **function} for function in self.functions]
        elif api == "anthropic":
            tools = [
                {"name": function["name"], "description": function["description"]}
                | {"input_schema": function["parameters"]}
                for function in self.functions
            ]
            if messages and messages[0]["role"] == "system":
                body["system"], messages = messages[0]["content"], messages[1:]
        return body | {turns_key: [*messages, *turns]} | ({"tools": tools} if tools else {})

    def storage(self, now_s: float) -> list[tuple[float, int]]:
        """(Start of a UTC day, token-seconds in it so far), for each day with storage not yet metered.

        A day's figure replaces its earlier ones, so metering again after a crash counts nothing twice.
        """
        end_s = min(now_s, self.expires_s)
        days_s = range(int(self.metered_s // 86_400) * 86_400, math.ceil(end_s), 86_400)
        return [
            (day_s, round(self.tokens * max(0.0, min(end_s, day_s + 86_400) - max(self.created_s, day_s))))
            for day_s in days_s
        ]


_NAMING_KEYS = ("cached_content", "cachedContent")


def name_in(body: JsonObject) -> str | None:
    """The cache that a request names. Raises ValueError."""
    nested: object = body
    for key in ("extra_body", "google", "cached_content"):  # as in Gemini's OpenAI-compatible API
        nested = nested.get(key) if isinstance(nested, dict) else None
    for name in (*map(body.get, _NAMING_KEYS), nested):
        if isinstance(name, str) and name:
            return PREFIX + name.removeprefix(PREFIX)
        if name is not None:
            raise ValueError(f'cached_content: expected a name, such as "{PREFIX}abc123"')
    return None


def _json_schema(schema: JsonObject) -> JsonObject:
    """Rewrites one of Gemini's own schemas, with types in capitals and keywords in snake case."""

    def inner(value: object) -> object:
        return _json_schema(value) if isinstance(value, dict) else value

    result = {to_camel(key): value for key, value in schema.items() if to_camel(key) != "propertyOrdering"}
    if isinstance(result.get("type"), str):
        result["type"] = result["type"].lower()
    if isinstance(result.get("properties"), dict):
        result["properties"] = {name: inner(value) for name, value in result["properties"].items()}
    if isinstance(result.get("anyOf"), list):
        result["anyOf"] = list(map(inner, result["anyOf"]))
    return result | ({"items": inner(result["items"])} if "items" in result else {})
