"""What breakpoints cost the HTTP process, beside the tokenising that it does anyway."""

import json
import os
import statistics
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

import click

from radixkv.config.json_types import JsonObject
from radixkv.harness import options

# A system prompt's characters, then the number of messages and the characters of each.
if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from radixkv.tenancy.breakpoints_offsets import Offsets

_SHAPES = [(1600, 1, 200), (16_000, 1, 200), (4000, 61, 200), (16_000, 61, 2000)]


def _request(system: int, messages: int, each: int) -> JsonObject:
    """Python's reference manual as a chat, with all the breakpoints that it has room for."""
    prose = " ".join(" ".join(topics.values()).split())
    turns: list[JsonObject] = [{"role": "system", "content": prose[:system]}]
    for index in range(messages):
        start = system + index * each
        turns.append({"role": ("user", "assistant")[index % 2], "content": prose[start : start + each]})
    for index in {0, messages // 2, max(messages - 2, 0), messages}:
        turns[index]["cache_control"] = {"type": "ephemeral"}
    return {"messages": turns}


def _cpu_us(work: Callable[[], object]) -> float:
    started_ns = time.process_time_ns()
    work()
    return (time.process_time_ns() - started_ns) / 1000


def _measure(
    tokenizer: "PreTrainedTokenizerBase", offsets: "Offsets", body: JsonObject, rounds: int, folder: Path
) -> JsonObject:
    from radixkv.config import Settings
    from radixkv.core.layout import KvLayout
    from radixkv.core.messages import Admitted, Started
    from radixkv.server.context import RequestContext
    from radixkv.server.port import TokenizedPrompt
    from radixkv.server.prompt_cache.hold_manager import HoldManager
    from radixkv.tenancy.breakpoints import outline
    from radixkv.tenancy.holds_file import HoldsFile

    nvme = {"path": folder, "size": "1GiB"}
    settings = Settings.model_validate({"model": "none", "state": folder, "kv-cache": {"nvme": nvme}})
    manager = HoldManager(settings, HoldsFile(folder / "holds.sqlite"), lambda *_, **__: None)
    manager.start(Started(KvLayout.plain(settings.kv_cache.block_size, 1), 0, {"nvme": 2**40}))
    messages, owner = body["messages"], RequestContext()

    def tokenise(count: int = len(messages)) -> list[int]:
        text = tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=True)
        return tokenizer.encode(text, add_special_tokens=False)

    ids = array("q", tokenise())
    request = TokenizedPrompt("", ids, len(ids))
    admitted = Admitted("", 0, (0, 0, 0), ids=bytes(8 * len(request.input_ids)))
    marked = [index + 1 for index, message in enumerate(messages) if "cache_control" in message]

    def locate() -> list[tuple[int, int]]:
        return offsets.marks(outline(body), request.input_ids)

    def hold() -> None:
        manager.claim(owner, request, None, locate())
        manager.admitted(admitted)

    work = {
        "locate": locate,
        "write": hold,
        "read": hold,
        "tokenise each prefix": lambda: [tokenise(count) for count in marked],
    }
    base_us, shares = [], {name: list[float]() for name in work}
    for index in range(rounds):
        request = request._replace(cache_salt=str(index))  # so each round writes anew, then reads
        for name, step in work.items():
            base_us.append(_cpu_us(tokenise))  # which also leaves the CPU's caches as a request finds them
            shares[name].append(100 * _cpu_us(step) / base_us[-1])
    return {
        "prompt_tokens": len(request.input_ids),
        "messages": len(messages),
        "breakpoints": len(marked),
        "tokenise_us": round(statistics.median(base_us)),
        "percent_of_tokenising": {name: round(statistics.median(of), 1) for name, of in shares.items()},
    }


@click.command("breakpoints")
@click.option(
    "--model", default=options.SMOLLM2, show_default=True, help="Whose tokenizer and template to use."
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=25, show_default=True)
def command(model: str, rounds: int) -> None:
    """CPU time for a request's breakpoints, as a share of templating and tokenising it, as JSON.

    `locate` reads them and finds their token offsets. `write` and `read` also hash the prefix and keep the
    table of holds. `tokenise each prefix` is the plain way to find the offsets.
    """
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # idle threads that spin would flatter the shares
    from transformers import AutoTokenizer

    from radixkv.engine.http.prefixes import offsets_for

    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.get_chat_template()
        offsets = offsets_for(tokenizer)
    except (OSError, ValueError) as error:
        raise options.Refusal(f"--model: {str(error).splitlines()[0]}") from None
    tokenizer.model_max_length = 2**31  # no model runs, so its limit is no cause for a warning
    with options.scratch_folder(None, "breakpoints") as folder:
        results = [_measure(tokenizer, offsets, _request(*shape), rounds, folder) for shape in _SHAPES]
    click.echo(json.dumps(results, indent=2))
