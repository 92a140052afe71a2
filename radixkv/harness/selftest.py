"""Shows that a configuration's answers and bytes survive every tier, load and a restart."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from radixkv.config.json_types import JsonObject
from radixkv.core.commands import Checksums
from radixkv.harness.server import Generation, Server, ServerError, merged
from radixkv.harness.walk import (
    COLD,
    LONG_TAIL_TOKENS,
    RESTART,
    logprob_gap,
    overwriting,
    plain_prompt,
    reusable_tokens,
    served_by,
    stranger,
    tier_settings,
    walk,
)

LOGPROB_TOLERANCE = 1e-3
_NEW_TOKENS = 8
_CLIENTS = 8
_SHORT_PROMPTS = 4
_CHURN_REQUESTS = 24


@dataclass
class Verdict:
    name: str
    requests: int = 0
    served_tokens: dict[str, int] = field(default_factory=dict)
    blocks_compared: int = 0
    blocks_changed: int = 0
    same_tokens: int = 0  # requests whose greedy tokens equal those of `mode: off`
    logprob_gap: float = 0.0
    answers_judged: bool = True
    problems: list[str] = field(default_factory=list)


@dataclass
class _Prompt:
    ids: list[int]
    reference: Generation
    reusable_tokens: int = 0  # of a repeat; known once the prod server has started
    # Checksums by tier, from when it was first computed. Computing it again may round differently.
    stored: Checksums | None = None


class _Examiner:
    def __init__(self, server: Server, exact: bool) -> None:
        self._server = server
        engine = server.stats()["engine"]
        self._block_tokens, self._compresses = engine["block_size"], engine["compression"] != "none"
        self._exact = exact and not self._compresses

    def judge(self, name: str, tier: str | None, answers: Sequence[tuple[_Prompt, Generation]]) -> Verdict:
        """`tier`, if given, must have served at least one whole prefix."""
        check = Verdict(name, len(answers), answers_judged=self._exact)
        whole = False
        for prompt, reply in answers:
            served = served_by(self._server, reply)
            whole |= served.get(tier or "", 0) >= prompt.reusable_tokens
            for source, tokens in served.items():
                check.served_tokens[source] = check.served_tokens.get(source, 0) + tokens
            check.same_tokens += reply.tokens == prompt.reference.tokens
            check.logprob_gap = max(check.logprob_gap, logprob_gap(reply, prompt.reference))
            if reply.cached_tokens < prompt.reusable_tokens:
                prompt.stored = self._checksums(prompt) if name == COLD else None
        if name != COLD:
            for prompt in {id(prompt): prompt for prompt, _ in answers}.values():
                self._compare_bytes(prompt, check)
        if check.blocks_changed:
            check.problems.append(f"{check.blocks_changed} of the blocks are not the bytes stored")
        if tier and not whole:
            check.problems.append(f"{tier} served no whole prefix")
        elif tier and not check.blocks_compared:
            check.problems.append("no restored block was left to compare")
        if self._exact and check.same_tokens < check.requests:
            check.problems.append("greedy tokens differ from those of mode: off")
        if self._exact and check.logprob_gap > LOGPROB_TOLERANCE:
            check.problems.append(f"logprobs differ by more than {LOGPROB_TOLERANCE}")
        if not (state := self._server.check())["ok"]:
            check.problems.append(f"an invariant is broken: {state.get('problem')}")
        return check

    def _checksums(self, prompt: _Prompt) -> Checksums:
        """Compression changes a block once, so later restores are held against the first."""
        if not self._compresses:
            return self._server.digest(prompt.ids)
        overwriting(len(prompt.ids))(self._server, "host-memory")
        self._server.generate(prompt.ids, _NEW_TOKENS)
        return {"gpu": self._server.digest(prompt.ids)["gpu"]}

    def _compare_bytes(self, prompt: _Prompt, check: Verdict) -> None:
        if not prompt.stored:
            return
        # What lies past the last resume point is computed again each time.
        blocks = prompt.reusable_tokens // self._block_tokens
        for tier, sums in self._server.digest(prompt.ids).items():
            pairs = zip(sums[:blocks], prompt.stored.get(tier, ()), strict=False)
            same = [now == then for now, then in pairs if now and then]
            check.blocks_compared += len(same)
            check.blocks_changed += same.count(False)

    def at_once(self, prompts: Sequence[_Prompt], strangers: int) -> list[tuple[_Prompt, Generation]]:
        """Asks for the prompts concurrently, among new ones that keep blocks moving down."""
        answers = []
        every = len(prompts) // strangers
        with ThreadPoolExecutor(_CLIENTS) as clients:
            others = []
            for index, prompt in enumerate(prompts, 1):
                answers.append((prompt, clients.submit(self._server.generate, prompt.ids, _NEW_TOKENS)))
                if index % every == 0:
                    ids = stranger(len(prompt.ids))
                    others.append(clients.submit(self._server.generate, ids, _NEW_TOKENS))
            for other in others:
                other.result()
        return [(prompt, future.result()) for prompt, future in answers]


def _is_float32(server: Server) -> bool:
    """Narrower types round differently in a hit than in a full prefill, with any cache."""
    flags = server.get("/server_info")
    return flags["dtype"] in ("float", "float32") and flags["kv_cache_dtype"] == "auto"


def run(
    settings: JsonObject,
    folder: Path,
    *,
    tiers: Sequence[str],
    prefix_tokens: int,
    env: Mapping[str, str] | None = None,
    on_start: Callable[[Server], object] = lambda _: None,
) -> Iterator[Verdict]:
    """Starts servers in `folder`, one at a time. `on_start` sees the one with the cache."""
    lengths = [prefix_tokens] + [prefix_tokens // 2] * _SHORT_PROMPTS
    all_ids = [plain_prompt(seed, length + LONG_TAIL_TOKENS) for seed, length in enumerate(lengths)]
    # The GPU pool cannot hold all of the prompts, so a mix of them keeps it restoring.
    settings = merged(settings, tier_settings(5 * prefix_tokens // 2, tiers))
    # On a GPU, `gpu.size` applies only in prod, and SGLang would otherwise take all of its memory.
    uncached = {"kv-cache": {"mode": "off"}, "sglang": {"max-total-tokens": 5 * prefix_tokens // 2}}
    with Server(merged(settings, uncached), folder / "off", env=env) as plain:
        long, *short = [_Prompt(ids, plain.generate(ids, _NEW_TOKENS)) for ids in all_ids]
        exact = _is_float32(plain)

    with Server(settings, folder / "prod", env=env) as server:
        on_start(server)
        for prompt in (long, *short):
            prompt.reusable_tokens = reusable_tokens(server, len(prompt.ids))
            if not prompt.reusable_tokens:
                raise ServerError(f"this model reuses none of {len(prompt.ids)} tokens; use a longer prefix")
        examiner = _Examiner(server, exact)
        for step in walk(server, long.ids, _NEW_TOKENS, demote=overwriting(len(long.ids))):
            yield examiner.judge(step.name, step.tier, [(long, step.reply)])

        first = [examiner.judge(COLD, None, [(p, server.generate(p.ids, _NEW_TOKENS))]) for p in short]
        yield from (check for check in first if check.problems)
        # Lowest first: each wave leaves the prompts in the tiers above for the next.
        for tier in reversed(tiers):
            overwriting(len(long.ids))(server, tier)
            yield examiner.judge(f"{tier}, under load", tier, examiner.at_once(short * 2, strangers=1))
        mixed = random.Random(0).choices([long, *short], k=_CHURN_REQUESTS)
        yield examiner.judge("overflowing", None, examiner.at_once(mixed, strangers=_CHURN_REQUESTS // 2))

        if "nvme" in tiers:
            server.restart()
            answers = [(prompt, server.generate(prompt.ids, _NEW_TOKENS)) for prompt in (long, *short)]
            yield examiner.judge(RESTART, "nvme", answers)
