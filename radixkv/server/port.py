"""What the HTTP layer needs from the engine. `engine.http` implements it with SGLang's objects."""

from array import array
from collections.abc import Callable
from typing import Annotated, NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from radixkv.config.json_types import JsonObject
from radixkv.tenancy.breakpoints_offsets import Offsets

# Sends an encoded command to every rank. A serial number other than 0 asks each group for a reply.
SendCommand = Callable[[str, int], None]

_Text = Annotated[str, Field(min_length=1)]


class TokenizedPrompt(NamedTuple):
    """One prompt on its way to a scheduler."""

    rid: str
    input_ids: array
    # How many leading tokens determine their KV. They end at the first image, sound, video or embedding.
    text_tokens: int
    extra_key: str | None = None
    cache_salt: str | None = None
    lora_id: str | None = None
    media: bytes = b""  # a digest of its first image, sound or video, as the client sent it


class Prefix(BaseModel):
    """A prefix as a client states it, for a pin, a named cache or an invalidation."""

    model_config = ConfigDict(extra="forbid")

    tenant: _Text | None = None
    adapter: _Text | None = None
    cache_salt: str | None = None
    extra_key: str | None = None
    input_ids: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] | None = None
    text: str | None = None
    system: str | None = None
    messages: list[JsonObject] | None = None
    tools: list[JsonObject] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.forms > 1:
            raise ValueError("give the prefix in one form: input_ids, text, or system, messages and tools")
        return self

    @property
    def forms(self) -> int:
        """In how many ways the prefix is given."""
        chat = (self.system, self.messages, self.tools) != (None, None, None)
        return chat + (self.input_ids is not None) + (self.text is not None)


class Prefixes(Protocol):
    """Turns a prefix into tokens, and has the engine compute them."""

    offsets: Offsets | None  # None until the vocabulary has been read, and if it cannot be

    async def read_vocabulary(self) -> None:
        """Sets `offsets`, unless the tokenizer cannot be read."""

    def adapters(self) -> dict[str, str]:
        """The engine's id for each loaded adapter, by name."""

    def adapter_in(self, model: str) -> str | None:
        """The adapter that a request's `model` field names."""

    async def tokens(self, prefix: Prefix) -> array:
        """The tokens with which every prompt that has this prefix begins. Raises ValueError."""

    async def prompt(self, path: str, body: JsonObject) -> TokenizedPrompt:
        """The prompt that prod would make of a request, without its tenant's namespace. Raises ValueError."""

    def check(self, tokens: array) -> None:
        """Raises ValueError unless the engine can compute these tokens."""

    async def compute(self, prefix: Prefix, tokens: array, group: int | None = None) -> None:
        """Prefills the tokens as part of the current request, in `group` if given. Raises ValueError."""
