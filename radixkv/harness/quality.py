"""Measures what int8 compression and FP8 KV each cost a model, against its exact KV.

A *passage* is a long prompt of prose with facts spread through it. Its KV is cached, and a fixed continuation
is scored on that KV: more prose, and then every fact again. So one early difference does not count against
all that follow.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from radixkv.config.json_types import JsonObject
from radixkv.harness.server import Server, ServerError, merged
from radixkv.harness.walk import LONG_TAIL_TOKENS, overwriting, tier_settings

_PASSAGES = 4
_PROSE_TOKENS = 256
_TOP_TOKENS = 32
_PLACES = "harbour library orchard tower bakery mill chapel market garden bridge school forge"
# Far above what rounding to 8 bits does, and far below what wrong KV does.
_BROKEN_KL = 0.05
# Room for the continuation, if each of its letters were a token.
_SPARE_TOKENS = 1024

Distribution = dict[int, float]  # the likeliest tokens' logprobs, likeliest first


@dataclass
class Score:
    name: str
    tokens: int = 0
    same_tokens: int = 0  # positions whose likeliest token is that of exact KV
    kl: float = 0.0  # the mean, in nats
    facts: int = 0
    recalled_facts: int = 0
    problem: str | None = None


class _Passage(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    answers: list[range]  # where in the continuation each fact's number lies


def prose() -> list[str]:
    """Chapters of Python's language reference, which need no download."""
    return list(dict.fromkeys(topics.values()))


def distributions(server: Server, prompt: list[int], continuation: list[int], top: int) -> list[Distribution]:
    """What the model expects at each token of the continuation, with the prompt taken from the cache."""
    reply = server.generate(prompt + continuation, 1, logprob_start_len=len(prompt) - 1, top_logprobs_num=top)
    rows = reply.meta["input_top_logprobs"][-len(continuation) :]
    return [{token: logprob for logprob, token, _ in row} for row in rows]


def divergence(exact: Distribution, other: Distribution) -> float:
    """KL over the tokens that both name, with all others counted as one. That can only understate it."""
    pairs = [(math.exp(exact[token]), math.exp(other[token])) for token in exact if token in other]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return sum(p * math.log(p / max(q, 1e-7)) for p, q in pairs if p > 1e-7)


def run(
    settings: JsonObject, folder: Path, *, prompt_tokens: int, env: Mapping[str, str] | None = None
) -> Iterator[Score]:
    """Scores exact KV, int8 and FP8, with servers in `folder`. `prompt_tokens` is a multiple of 256."""
    settings = merged(settings, tier_settings(2 * prompt_tokens + 2 * _SPARE_TOKENS, ("gpu", "host-memory")))
    exact, int8 = [], []
    with Server(merged(settings, {"kv-cache": {"compression": "int8"}}), folder / "int8", env=env) as server:
        most_tokens = server.get("/server_info")["max_req_input_len"] - _SPARE_TOKENS
        passages = list(_passages(_encoder(server), min(prompt_tokens, max(most_tokens // 256, 1) * 256)))
        for passage in passages:
            exact.append(_cached_and_scored(server, passage))
            overwriting(_PROSE_TOKENS)(server, "host-memory")
            int8.append(_scored(server, passage))
        was_restored = server.stats()["tiers"]["host-memory"]["matched_tokens"] > 0
    yield _score("exact", passages, exact, exact)
    score = _score("int8", passages, exact, int8)
    if not was_restored:
        score.problem = "no prompt came back from host memory"
    elif not score.kl < _BROKEN_KL:
        score.problem = "int8 is too far from exact KV to be used with this model"
    yield score

    fp8 = {"kv-cache": {"compression": "none"}, "sglang": {"kv-cache-dtype": "fp8_e4m3"}}
    try:
        with Server(merged(settings, fp8), folder / "fp8", env=env) as server:
            scored = [_cached_and_scored(server, passage) for passage in passages]
    except ServerError:
        yield Score("fp8", problem="SGLang could not run this model with FP8 KV here")
    else:
        yield _score("fp8", passages, exact, scored)


def _encoder(server: Server) -> Callable[[str, bool], list[int]]:
    """Gives a text's tokens, with the start token if asked. Without a tokenizer, they are its bytes."""
    if server.get("/server_info")["skip_tokenizer_init"]:
        return lambda text, _: list(text.encode())
    return lambda text, starts: server.post("/v1/tokenize", {"prompt": text, "add_special_tokens": starts})[
        "tokens"
    ]


def _passages(encode: Callable[[str, bool], list[int]], prompt_tokens: int) -> Iterator[_Passage]:
    text, rng = " ".join(" ".join(prose()).split()), random.Random(0)
    places = _PLACES.split()[: prompt_tokens // 128]
    for number in range(_PASSAGES):
        start = number * len(text) // _PASSAGES
        filler = encode((text[start:] + text[:start])[: 8 * (prompt_tokens + _PROSE_TOKENS)], True)
        facts = [
            (encode(f"\nThe code of the {place} is", False), encode(f" {rng.randrange(10**4, 10**5)}", False))
            for place in places
        ]
        prompt: list[int] = []
        for index, (question, answer) in enumerate(facts, 1):
            taken = index * (prompt_tokens + 1) // (len(facts) + 1) - len(prompt) - len(question + answer)
            prompt += filler[:taken] + question + answer + encode(".\n", False)
            del filler[:taken]
        # A prompt's last token is computed again, so it lies past the cached blocks.
        taken = prompt_tokens + 1 - len(prompt)
        prompt, continuation, answers = prompt + filler[:taken], filler[taken : taken + _PROSE_TOKENS], []
        for question, answer in rng.sample(facts, len(facts)):
            continuation += question + answer
            answers.append(range(len(continuation) - len(answer), len(continuation)))
            continuation += encode(".", False)
        yield _Passage(prompt, continuation, answers)


def _cached_and_scored(server: Server, passage: _Passage) -> list[Distribution]:
    server.generate(passage.prompt + passage.continuation[:LONG_TAIL_TOKENS], 1)
    return _scored(server, passage)


def _scored(server: Server, passage: _Passage) -> list[Distribution]:
    return distributions(server, passage.prompt, passage.continuation, _TOP_TOKENS)


def _score(
    name: str,
    passages: Sequence[_Passage],
    exact: Sequence[list[Distribution]],
    found: Sequence[list[Distribution]],
) -> Score:
    score = Score(name)
    for passage, expected, rows in zip(passages, exact, found, strict=True):
        likeliest = [next(iter(row)) for row in rows]
        score.tokens += len(rows)
        score.same_tokens += sum(
            next(iter(row)) == ours for row, ours in zip(expected, likeliest, strict=True)
        )
        score.kl += sum(map(divergence, expected, rows))
        score.facts += len(passage.answers)
        score.recalled_facts += sum(
            all(likeliest[at] == passage.continuation[at] for at in answer) for answer in passage.answers
        )
    score.kl = max(score.kl / score.tokens, 0.0)
    return score
