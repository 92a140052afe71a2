"""What FP8 KV buys and costs on a real model: size, restore time and greedy agreement."""

import json
import statistics
from contextlib import ExitStack
from pathlib import Path

import click

from radixkv.bench.ttft import drop_page_cache
from radixkv.config.json_types import JsonObject
from radixkv.harness import options, quality, seeded
from radixkv.harness.server import Server, merged
from radixkv.harness.walk import TAIL_TOKENS, leave_only, tier_settings

_PREFIX_TOKENS = 2048
_PASSAGE_TOKENS = 256
_NEW_TOKENS = 32
_RESTORES = 9


def _restores(servers: dict[str, Server]) -> dict[str, dict[str, float]]:
    prompt = seeded.prompt(0, _PREFIX_TOKENS + TAIL_TOKENS)
    decisions: dict[str, list[JsonObject]] = {name: [] for name in servers}
    for _ in range(_RESTORES + 1):
        for name, server in servers.items():
            decisions[name].append(server.decision(server.generate(prompt, 1)))
            leave_only(server, "nvme")
            drop_page_cache(server.folder / "kv")
    return {
        name: {"bytes_per_token": servers[name].stats()["engine"]["bytes_per_token"]}
        | {
            key: statistics.median(line[key] for line in lines[1:])
            for key in ("bytes_restored", "restore_ms", "ttft_ms")
        }
        for name, lines in decisions.items()
    }


def _agreement(wide: Server, fp8: Server, passages: int) -> dict[str, int]:
    """Both continue the same passages."""
    texts = [text[:4000] for text in quality.prose() if len(text) > 2000][:passages]
    same_tokens = same_answers = 0
    for text in texts:
        ids = wide.post("/v1/tokenize", {"prompt": text})["tokens"][:_PASSAGE_TOKENS]
        expected = wide.generate(ids, _NEW_TOKENS).tokens
        same_answers += fp8.generate(ids, _NEW_TOKENS).tokens == expected
        # Fed the reference's tokens, so that one early difference does not count against all that follow.
        choices = [next(iter(row)) for row in quality.distributions(fp8, ids, expected, 1)]
        same_tokens += sum(ours == theirs for ours, theirs in zip(choices, expected, strict=True))
    return {
        "tokens": len(texts) * _NEW_TOKENS,
        "same_tokens": same_tokens,
        "answers": len(texts),
        "same_answers": same_answers,
    }


@click.command("fp8")
@click.option(
    "--model", default=options.SMOLLM2, show_default=True, help="A hub name or a folder, with a tokenizer."
)
@click.option(
    "--passages", type=click.IntRange(1, 32), default=16, show_default=True, help="Texts to continue."
)
@options.flags_option
@options.scratch_option
def command(model: str, passages: int, flags: JsonObject, scratch: Path | None) -> None:
    """FP8 KV beside the model's own KV dtype: size, restore time and greedy agreement, as JSON."""
    settings = merged(options.model_settings(model, flags), tier_settings(2 * _PREFIX_TOKENS))
    with options.scratch_folder(scratch, "fp8") as folder, ExitStack() as running:
        servers = {
            dtype: running.enter_context(
                Server(merged(settings, {"sglang": {"kv-cache-dtype": dtype}}), folder / dtype)
            )
            for dtype in ("auto", "fp8_e4m3")
        }
        result = {
            "restore": _restores(servers),
            "agreement": _agreement(servers["auto"], servers["fp8_e4m3"], passages),
        }
    click.echo(json.dumps(result, indent=2))
