"""Walks one prompt down through a server's tiers and back."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from radixkv.config.json_types import JsonObject
from radixkv.core.layout import KvLayout
from radixkv.harness import seeded
from radixkv.harness.server import Generation, Server

TIERS = ("gpu", "host-memory", "nvme")
COLD, RESTART = "recomputed", "nvme, restarted"
# SGLang always computes a prompt's last token, so a prefix needs a tail to be reused whole.
TAIL_TOKENS = 3
# A stored resume point lies before a prompt's last few tokens, which a chat template may not repeat.
LONG_TAIL_TOKENS = 12

_stranger_seeds = count(1_000_000)


class Step(NamedTuple):
    name: str  # COLD, a tier, or RESTART
    reply: Generation

    @property
    def tier(self) -> str | None:
        """The tier that should have served the prefix."""
        return {COLD: None, RESTART: "nvme"}.get(self.name, self.name)


def tier_settings(gpu_tokens: int, tiers: Sequence[str] = TIERS) -> JsonObject:
    """Prod with tiers so small that a few prompts fill the upper ones. Every held block is restored."""
    sizes: JsonObject = {
        "gpu": {"size": f"{gpu_tokens} tokens"},
        "host-memory": {"size": f"{3 * gpu_tokens} tokens"},
        "nvme": {"size": f"{32 * gpu_tokens} tokens", "drive-writes-per-day": "unlimited"},
    }
    cache = {"mode": "prod", "tiers": list(tiers), "restore": "always"}
    return {"kv-cache": cache | {tier: sizes[tier] for tier in tiers}}


def plain_prompt(seed: int, tokens: int) -> list[int]:
    """Random ids that any model takes, and among which no seeded model has the mark of an image."""
    return seeded.prompt(seed, tokens, 256)


def stranger(tokens: int) -> list[int]:
    """A prompt that this process has not sent before."""
    return plain_prompt(next(_stranger_seeds), tokens)


def leave_only(server: Server, tier: str) -> None:
    """Empties the tiers above `tier`."""
    if tier != "gpu":
        server.evict(TIERS[TIERS.index(tier) - 1])


def overwriting(tokens: int) -> Callable[[Server, str], None]:
    """Like `leave_only`, and then fills the freed pages with another prompt.

    A restore tends to get the same pages back, and their old bytes would hide a copy that never happened.
    """

    def demote(server: Server, tier: str) -> None:
        if tier != "gpu":
            leave_only(server, tier)
            server.generate(stranger(tokens), 1)
            leave_only(server, tier)

    return demote


def walk(
    server: Server,
    prompt: Sequence[int],
    new_tokens: int = 4,
    *,
    tiers: Sequence[str] | None = None,
    restart: bool = False,
    demote: Callable[[Server, str], None] = leave_only,
    **fields: object,
) -> Iterator[Step]:
    """Asks for a new prompt, then again from each tier. `demote` moves it down to the tier it is given.

    It pauses at each step, so that the caller can look at the server before the prompt moves on.
    """
    tiers = tiers or server.settings["kv-cache"]["tiers"]
    yield Step(COLD, server.generate(prompt, new_tokens, **fields))
    for tier in tiers:
        demote(server, tier)
        yield Step(tier, server.generate(prompt, new_tokens, **fields))
    if restart and "nvme" in tiers:
        server.restart()
        yield Step(RESTART, server.generate(prompt, new_tokens, **fields))


def reusable_tokens(server: Server, prompt_tokens: int) -> int:
    """How much of a prompt a prod server should reuse at least, from any tier, when it comes again.

    That is whole blocks, short of the last token and of any that a draft looks ahead to. With windows or
    states it ends at the resume point that is kept for the prompt's next turn.
    """
    engine = server.stats()["engine"]
    layout = KvLayout(engine["block_size"], (), engine["point_grid_tokens"], engine["lookahead_tokens"])
    has_points = engine["point_bytes"] > 0
    blocks = layout.prompt_end_blocks(prompt_tokens) if has_points else layout.blocks_in(prompt_tokens - 1)
    return blocks * layout.block_tokens


def served_by(server: Server, reply: Generation) -> dict[str, int]:
    """The tokens that each tier gave to a request, from the decision log."""
    return {tier: tokens for tier, tokens in server.decision(reply)["tiers"].items() if tokens}


def logprob_gap(reply: Generation, reference: Generation) -> float:
    """The largest difference, over the tokens for which both had the same context."""
    gaps = [0.0]
    for index, (ours, theirs) in enumerate(zip(reply.logprobs, reference.logprobs, strict=True)):
        gaps.append(abs(ours - theirs))
        if reply.tokens[index] != reference.tokens[index]:
            break
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf
