"""Tokenises and computes the prefixes of pins, named caches and invalidations, with SGLang's own code."""

import asyncio
import logging
from array import array

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.datastructures import State
from transformers import PreTrainedTokenizerBase

from radixkv.config import roles
from radixkv.config.json_types import JsonObject
from radixkv.core import chat_apis, repairs
from radixkv.core.billing_line import drop_from_request
from radixkv.server.port import Prefix, TokenizedPrompt
from radixkv.server.prompts import Prompts
from radixkv.server.state import ServerState
from radixkv.tenancy.breakpoints import outline
from radixkv.tenancy.breakpoints_offsets import Offsets

logger = logging.getLogger(__name__)


def offsets_for(tokenizer: PreTrainedTokenizerBase) -> Offsets:
    """Reads a vocabulary with XGrammar, which knows the bytes that a token stands for in each kind."""
    from xgrammar import TokenizerInfo

    if hasattr(tokenizer, "init_xgrammar"):
        return Offsets(tokenizer.init_xgrammar()[0].decoded_vocab)
    return Offsets(TokenizerInfo.from_huggingface(tokenizer).decoded_vocab)


class SglangPrefixes:
    """Implements `server.port.Prefixes`."""

    def __init__(self, state: State, server: ServerState, prompts: Prompts) -> None:
        """`state` is the app's, which SGLang fills in as it starts."""
        self._state, self._role = state, roles.role(server.settings)
        self._prompts = prompts
        self._reading: asyncio.Task[None] | None = None
        self.offsets: Offsets | None = None

    @property
    def _manager(self) -> TokenizerManager:
        return self._state.openai_serving_chat.tokenizer_manager

    async def read_vocabulary(self) -> None:
        self._reading = self._reading or asyncio.create_task(asyncio.to_thread(self._read_vocabulary))
        if not self._reading.done():
            await asyncio.shield(self._reading)

    def adapters(self) -> dict[str, str]:
        return {name: ref.lora_id for name, ref in self._manager.lora_registry.get_all_adapters().items()}

    def adapter_in(self, model: str) -> str | None:
        return self._state.openai_serving_chat._resolve_lora_path(model.removeprefix("models/"), None)

    async def tokens(self, prefix: Prefix) -> array:
        if prefix.input_ids is not None:
            ids = prefix.input_ids
        elif self._manager.tokenizer is None:
            raise ValueError("this server has no tokenizer, so it takes only input_ids")
        elif prefix.text is not None:
            # The last token may merge with whatever follows it in a prompt.
            ids = (await asyncio.to_thread(self._manager.tokenizer.encode, prefix.text))[:-1]
        else:
            await self.read_vocabulary()
            ids = await self._templated(prefix)
        return array("q", ids)

    async def prompt(self, path: str, body: JsonObject) -> TokenizedPrompt:
        text = {key: value for key, value in body.items() if isinstance(value, str)}
        given = body.get("input_ids") or body.get("prompt")
        if isinstance(given, list):
            ids = chat_apis.token_ids(given)
        else:
            ids = (await self._prompts.render(path, body, self._prompts.chosen)).tokens
        adapter = self.adapter_in(text.get("model", "")) or text.get("lora_path")
        if adapter and adapter not in self.adapters():
            raise ValueError("the request names an adapter that is not loaded")
        lora_id = self.adapters()[adapter] if adapter else None
        return TokenizedPrompt(
            "", array("q", ids), len(ids), text.get("extra_key"), text.get("cache_salt"), lora_id
        )

    def check(self, tokens: array) -> None:
        # An unknown id would end the scheduler's process.
        if max(tokens) >= (size := self._manager.model_config.vocab_size):
            raise ValueError(f"input_ids: the model's ids are below {size:,}")
        if len(tokens) >= (most := self._manager.max_req_input_len):
            raise ValueError(
                f"the prefix has {len(tokens):,} tokens, but a prompt must have fewer than {most:,}"
            )

    async def compute(self, prefix: Prefix, tokens: array, group: int | None = None) -> None:
        request = GenerateReqInput(
            input_ids=tokens.tolist(),
            sampling_params={"max_new_tokens": 0},
            lora_path=prefix.adapter,
            cache_salt=prefix.cache_salt,
            extra_key=prefix.extra_key,
            routed_dp_rank=group,
        )
        if self._role == "prefill":  # no decode replica waits for this KV
            request.bootstrap_host, request.bootstrap_room = FAKE_BOOTSTRAP_HOST, group or 0
        async for _ in self._manager.generate_request(request):
            pass

    def _read_vocabulary(self) -> None:
        try:
            self.offsets = offsets_for(self._manager.tokenizer)
        except Exception as error:
            logger.warning("radixkv: breakpoints will hold nothing; cannot read the vocabulary: %s", error)

    async def _templated(self, prefix: Prefix) -> list[int]:
        if self.offsets is None:
            raise ValueError("messages cannot be located with this model's tokenizer; give input_ids or text")
        system = [] if prefix.system is None else [{"role": "system", "content": prefix.system}]
        messages = system + (prefix.messages or [])
        if repairs.BILLING_HEADER in self._prompts.in_force:
            messages = drop_from_request({"messages": messages})["messages"]
        blocks = outline({"tools": prefix.tools, "messages": messages})
        # Templates lay out the last turn in their own way, and some want a user's turn.
        if not messages or messages[-1].get("role") not in ("user", "tool"):
            messages = [*messages, {"role": "user", "content": "?"}]
        body = {"messages": messages, "tools": prefix.tools or None}
        ids = (await self._prompts.render(chat_apis.CHAT, body, self._prompts.in_force)).tokens
        if not blocks.blocks:
            return []
        ends = await asyncio.to_thread(self.offsets.of, blocks, array("q", ids), [len(blocks.blocks) - 1])
        return ids[: ends[0]]
