"""Where a request's blocks end among the tokens that the chat template made of it.

Rendering and tokenising each prefix again would cost several times the request's own tokenising. Instead the
real prompt's tokens are spelled out as bytes, and the blocks are looked up there, in order. That works with
any template or encoder, and cannot change the prompt. A doubt ends a block early, which holds a little less.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import orjson

from radixkv.config.json_types import JsonObject
from radixkv.tenancy.breakpoints import Outline

# The most markup expected between two strings of one structure.
_GAP_BYTES = 512
# A search for a text that the template left out reads the rest of the prompt. Later ones stay close.
_MOST_MISSES = 16
_PROBE_BYTES = 32


class Offsets:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        """`pieces` has each token's bytes, by id."""
        self._pieces = np.array(pieces, dtype=object)
        self._lengths = np.fromiter(map(len, pieces), np.uint16, len(pieces))

    def marks(self, request: Outline, input_ids: array) -> list[tuple[int, int]]:
        """Each breakpoint's tokens and seconds to live."""
        return list(
            zip(self.of(request, input_ids, list(request.marks)), request.marks.values(), strict=True)
        )

    def of(self, request: Outline, input_ids: array, blocks: Sequence[int]) -> list[int]:
        """For each of `blocks`, in rising order, the number of tokens up to its end."""
        ids = np.frombuffer(input_ids, np.int64)
        ends = _ends(request, b"".join(self._pieces.take(ids, mode="clip").tolist()), blocks)
        return self._lengths.take(ids, mode="clip").cumsum(dtype=int).searchsorted(ends, "right").tolist()


def _ends(request: Outline, prompt: bytes, wanted: Sequence[int]) -> list[int]:
    blocks, last_tool = request.blocks, request.tools - 1
    tools = [block for block in blocks[: request.tools] if isinstance(block, dict)]
    ends = {
        index: _tool_end(tools[: index + 1], prompt)
        for index in {*wanted, last_tool}
        if 0 <= index <= last_tool
    }
    tools_end, reader = ends.get(last_tool, 0), _Reader(prompt)
    for index in range(request.tools, wanted[-1] + 1):
        block = blocks[index]
        if index == request.head:
            reader.skip_to(tools_end)
        if isinstance(block, str):
            reader.text(block)
        else:
            reader.structure(block)
        # Some templates put the tools after the system prompt, whose breakpoint must still cover them.
        ends[index] = max(reader.end, tools_end) if index == request.head - 1 else reader.end
    return [ends[index] for index in wanted]


def _tool_end(tools: list[JsonObject], prompt: bytes) -> int:
    """Where the last of `tools` ends in the prompt, or 0 if the template left it out.

    Its description finds it better than its name, which the system prompt and the calls may mention too.
    """
    tool, description = tools[-1], tools[-1].get("description")
    needles, count = [orjson.dumps(tool.get("name"))], 1
    if isinstance(description, str) and description.strip():
        needles = [description.strip().encode(), _in_json(description.strip())]
        count = sum(other.get("description") == description for other in tools)
    for needle in needles:
        *before, rest = prompt.split(needle, count)
        if before:
            reader = _Reader(prompt)
            reader.skip_to(len(prompt) - len(rest))
            reader.structure(tool.get("input_schema") or tool.get("parameters"))
            return reader.end
    return 0


class _Reader:
    def __init__(self, prompt: bytes) -> None:
        self._prompt = prompt
        self._misses = 0
        self._certain = 0  # the end of the last text; parts of a structure may have matched by chance
        self.end = 0

    def skip_to(self, offset: int) -> None:
        self._certain = self.end = max(self.end, offset)

    def text(self, text: str) -> None:
        if not (text := text.strip()):
            return
        if self._whole(text.encode()) or self._whole(_in_json(text)):
            return
        self._misses += 1
        # Rewritten, as when earlier reasoning is cut from an answer: its last line may still be there.
        self._near(text.rpartition("\n")[2].lstrip().encode(), 4 * len(text))

    def structure(self, value: object) -> None:
        for text in _strings(value):
            if not self._near(text.encode()):
                self._near(_in_json(text))

    def _whole(self, needle: bytes) -> bool:
        prompt, start, stop = self._prompt, self._certain, len(self._prompt)
        if self._misses >= _MOST_MISSES:
            start, stop = self.end, self.end + len(needle) + _GAP_BYTES
        # Searching for a long needle begins with a slow pass over it. Comparing one does not.
        start = prompt.find(needle[:_PROBE_BYTES], start, stop)
        if start >= 0 and not prompt.startswith(needle, start):
            start = prompt.find(needle, start, stop)
        if start < 0:
            return False
        # A tool's result may repeat an argument of its call.
        if start + len(needle) > self.end or not self._near(needle):
            self.end = start + len(needle)
        self._certain = self.end
        return True

    def _near(self, needle: bytes, further: int = 0) -> bool:
        start = self._prompt.find(needle, self.end, self.end + len(needle) + _GAP_BYTES + further)
        if start >= 0:
            self.end = start + len(needle)
        return start >= 0


def _in_json(text: str) -> bytes:
    return orjson.dumps(text)[1:-1]


def _strings(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            waiting += reversed(item)
        elif isinstance(item, dict):
            if item.keys() == {"name", "arguments"}:  # a call in OpenAI's shape, whose JSON is laid out anew
                with suppress(orjson.JSONDecodeError):
                    waiting += orjson.loads(item["arguments"]), item["name"]
                    continue
            for key in reversed(item):
                waiting += item[key], key
