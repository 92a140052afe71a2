"""A prefix as a client states it, as tokens, and as blocks that the engine has computed."""

import asyncio
import logging
from array import array
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.managers.io_struct import GenerateReqInput

from radixkv.config import Settings, roles
from radixkv.server import state
from radixkv.server.prompt_cache.handlers import caller
from radixkv.tenancy.breakpoints import outline
from radixkv.tenancy.breakpoints_offsets import Offsets
from radixkv.tenancy.holds import Hold

logger = logging.getLogger(__name__)

WARMING = "warming"  # in an exchange's extras: the hold that its one request computes, and its path

_Text = Annotated[str, Field(min_length=1)]


class Prefix(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenant: _Text | None = None
    adapter: _Text | None = None
    cache_salt: str | None = None
    extra_key: str | None = None
    input_ids: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] | None = None
    text: str | None = None
    system: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.forms > 1:
            raise ValueError("give the prefix in one form: input_ids, text, or system, messages and tools")
        return self

    @property
    def forms(self) -> int:
        chat = (self.system, self.messages, self.tools) != (None, None, None)
        return chat + (self.input_ids is not None) + (self.text is not None)


def offsets_for(tokenizer: Any) -> Offsets:
    """XGrammar knows what bytes a token stands for in each kind of vocabulary."""
    from xgrammar import TokenizerInfo

    if hasattr(tokenizer, "init_xgrammar"):
        return Offsets(tokenizer.init_xgrammar()[0].decoded_vocab)
    return Offsets(TokenizerInfo.from_huggingface(tokenizer).decoded_vocab)


class Prefixes:
    def __init__(self, state: Any, settings: Settings) -> None:
        """`state` is the app's, which SGLang fills in as it starts."""
        self._state = state
        self.role = roles.role(settings)
        self._reading: asyncio.Task[None] | None = None
        self.offsets: Offsets | None = None

    @property
    def _block_tokens(self) -> int:
        server = state.current
        return server.engine.layout.block_tokens if server.engine else server.settings.kv_cache.block_size

    @property
    def _manager(self) -> Any:
        return self._state.openai_serving_chat.tokenizer_manager

    async def read_vocabulary(self) -> None:
        """Sets `offsets`, unless the tokenizer cannot be read."""
        self._reading = self._reading or asyncio.create_task(asyncio.to_thread(self._read_vocabulary))
        if not self._reading.done():
            await asyncio.shield(self._reading)

    def adapters(self) -> dict[str, str]:
        """SGLang's ids, by name."""
        return {name: ref.lora_id for name, ref in self._manager.lora_registry.get_all_adapters().items()}

    def adapter_in(self, model: str) -> str | None:
        return self._state.openai_serving_chat._resolve_lora_path(model.removeprefix("models/"), None)

    async def tokens(self, prefix: Prefix) -> array:
        """The prefix's whole blocks. Raises ValueError."""
        if prefix.input_ids is not None:
            ids = prefix.input_ids
        elif self._manager.tokenizer is None:
            raise ValueError("this server has no tokenizer, so it takes only input_ids")
        elif prefix.text is not None:
            # The last token may merge with whatever follows it in a prompt.
            ids = (await asyncio.to_thread(self._manager.tokenizer.encode, prefix.text))[:-1]
        else:
            await self.read_vocabulary()
            ids = await asyncio.to_thread(self._templated, prefix)
        if len(ids) < self._block_tokens:
            raise ValueError(
                f"the prefix has {len(ids)} tokens; the least is one block of {self._block_tokens}"
            )
        return array("q", ids[: len(ids) - len(ids) % self._block_tokens])

    def check(self, tokens: array) -> None:
        """Raises ValueError unless the engine can compute them. An unknown id would end its process."""
        if max(tokens) >= (size := self._manager.model_config.vocab_size):
            raise ValueError(f"input_ids: the model's ids are below {size:,}")
        if len(tokens) >= (most := self._manager.max_req_input_len):
            raise ValueError(
                f"the prefix has {len(tokens):,} tokens, but a prompt must have fewer than {most:,}"
            )

    async def compute(self, prefix: Prefix, tokens: array, hold: Hold, path: list[int]) -> None:
        """Prefills the tokens as a request of the current exchange. Raises ValueError."""
        caller().extras[WARMING] = hold, path
        request = GenerateReqInput(
            input_ids=tokens.tolist(),
            sampling_params={"max_new_tokens": 0},
            lora_path=prefix.adapter,
            cache_salt=prefix.cache_salt,
            extra_key=prefix.extra_key,
        )
        if self.role == "prefill":  # no decode replica waits for this KV
            request.bootstrap_host, request.bootstrap_room = FAKE_BOOTSTRAP_HOST, 0
        async for _ in self._manager.generate_request(request):
            pass

    def _read_vocabulary(self) -> None:
        try:
            self.offsets = offsets_for(self._manager.tokenizer)
        except Exception as error:
            logger.warning("radixkv: breakpoints will hold nothing; cannot read the vocabulary: %s", error)

    def _templated(self, prefix: Prefix) -> list[int]:
        if self.offsets is None:
            raise ValueError("messages cannot be located with this model's tokenizer; give input_ids or text")
        system = [] if prefix.system is None else [{"role": "system", "content": prefix.system}]
        messages = system + (prefix.messages or [])
        blocks = outline({"tools": prefix.tools, "messages": messages})
        # Templates lay out the last turn in their own way, and some want a user's turn.
        if not messages or messages[-1].get("role") not in ("user", "tool"):
            messages = [*messages, {"role": "user", "content": "?"}]
        request = ChatCompletionRequest(messages=messages, tools=prefix.tools or None)
        ids = self._state.openai_serving_chat._process_messages(request, False).prompt_ids
        return (
            ids[: self.offsets.of(blocks, array("q", ids), [len(blocks.blocks) - 1])[0]]
            if blocks.blocks
            else []
        )
