"""The three experiments. Each yields runs: plain records, one per contender and repeat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from radixkv.bench.serve import counters, figures
from radixkv.bench.serve.client import Ask, Endpoint, Sample
from radixkv.bench.serve.contenders import NO_CACHE, Contender, LocalContender
from radixkv.bench.serve.questions import ANSWER_TOKENS, QuizQuestion, questions
from radixkv.bench.serve.text import Piece, render
from radixkv.bench.serve.workloads import Request, Scale, Workload, arrival_times, with_background
from radixkv.config.json_types import JsonObject
from radixkv.harness.options import Refusal
from radixkv.harness.server import ServerError, cause_of

Run = JsonObject  # as it stands in the JSON result

_FIRST_CLIENTS = 4
_LOAD = 0.7  # of the slowest contender's throughput, when no rate is given
_CALIBRATION_REQUESTS = 12


class Limits(NamedTuple):
    """What a run must keep, in ms. With p95 alone, a server could win by starving its cold requests."""

    p95_ms: float  # to the first token
    p99_ms: float
    later_token_ms: float

    @classmethod
    def around(cls, p95_ms: float) -> "Limits":
        return cls(p95_ms, 3 * p95_ms, p95_ms / 2)

    def share_used(self, run: Run) -> float:
        """Of the limit that the run came closest to. Over 1, it broke that limit."""
        found = run["first_token_ms"]["p95"], run["first_token_ms"]["p99"], run["later_token_ms"]
        return max((figure or 0) / limit for figure, limit in zip(found, self, strict=True))


def asks_of(requests: Sequence[Request], contender: Contender, *purpose: object) -> list[Ask]:
    salt = _salt(contender, *purpose)
    return [Ask(render(request.pieces, salt), request.new_tokens, request.background) for request in requests]


def _salt(contender: Contender, *purpose: object) -> int:
    """Servers that were started here all get the same text, and none gets a run's text twice."""
    return xxh3_64_intdigest(repr(purpose).encode(), contender.salt)


def strangers(count: int, tokens: int, new_tokens: int) -> list[Request]:
    return [Request((Piece(label, tokens),), new_tokens) for label in range(count)]


def search(
    run_at: Callable[[int], Run], clients: int, most_clients: int, limits: Limits, fewest_clients: int = 1
) -> list[Run]:
    """Halves the clients until a run keeps the limits, or doubles them while there is room for that."""
    runs: dict[int, Run] = {}
    while fewest_clients <= clients <= most_clients and clients not in runs:
        run = runs[clients] = run_at(clients)
        used = limits.share_used(run)
        run["within_limit"] = not run["failed"] and used <= 1
        if not run["within_limit"]:
            clients //= 2
        elif used <= 0.5:  # on a busy server, waits grow with the number of clients
            clients *= 2
    return list(runs.values())


@dataclass
class Bench:
    contenders: Sequence[Contender]
    scale: Scale
    seed: int
    repeats: int
    advance: Callable[[str], None]  # called before each contender's turn
    notes: list[str] = field(default_factory=list)

    def in_turn(self, repeat: int, label: str) -> Iterator[Contender]:
        """The order is reversed at each repeat, so that a drift in the machine's speed cancels."""
        for contender in self.contenders[:: -1 if repeat % 2 else 1]:
            self.advance(f"{label}: {contender.name}")
            yield contender

    def _warm_up(self, endpoint: Endpoint, contender: Contender, name: str) -> None:
        """Also the check that the server takes our longest prompts at all, which a stand-in always does."""
        tokens = self.scale.prompt_tokens // 2 if self.scale.modelled else self.scale.longest_tokens
        asks = asks_of(strangers(2, tokens, self.scale.new_tokens), contender, name)
        for ask in [*asks, *asks]:
            if error := endpoint.send([ask])[0].error:
                raise Refusal(f"{endpoint.url} failed on a prompt of {tokens:,} words: {error}")

    def warm_up(self) -> None:
        for contender in self.in_turn(0, "Warming up"):
            self._warm_up(contender.endpoint, contender, "first")

    def measure(
        self, contender: Contender, asks: list[Ask], clients: int = 1, times_s: Sequence[float] | None = None
    ) -> tuple[list[Sample], Run]:
        """One run from an empty cache, whose first quarter is not measured."""
        endpoint, warm = contender.endpoint, len(asks) // 4
        contender.reset()
        written_before = contender.written_bytes()
        endpoint.send(asks[:warm], clients=clients)
        before, cpu_before_s = counters.parse(endpoint.metrics()), contender.cpu_s()
        started = endpoint.now_s()
        samples = endpoint.send(asks[warm:], clients=clients, times_s=times_s)
        elapsed_s, cpu_s = endpoint.now_s() - started, contender.cpu_s()
        after = counters.parse(endpoint.metrics())
        shares = counters.modelled_shares(before, after, elapsed_s * self.scale.groups)
        try:
            contender.finish_writes()
            written = contender.written_bytes()
        except ServerError as error:  # only a server that was started here raises it
            assert isinstance(contender, LocalContender)
            self.notes.append(f"{contender.name} died in a run, and was started again: {cause_of(error)}")
            contender.server.restart(crash=True, keep_port=True)
            written = cpu_s = None
        return samples, {
            "requests_per_s": sum(not sample.error for sample in samples) / elapsed_s,
            "cpu_ms_per_request": cpu_s and cpu_before_s and 1000 * (cpu_s - cpu_before_s) / len(samples),
            "disk_written_bytes": None if written is None else written - (written_before or 0),
            **counters.movement(before, after),
            **({"modelled": shares} if self.scale.modelled else {}),
        }

    def throughput(
        self, workloads: Mapping[str, Workload], limits: Limits, load: int | None
    ) -> Iterator[Run]:
        """Every load is given the same requests, from an empty cache. `load` fixes the number of clients."""
        for name, workload in workloads.items():
            clients = {contender.name: _FIRST_CLIENTS for contender in self.contenders}
            for repeat in range(self.repeats):
                requests = workload(self.scale, self.seed + repeat)
                # Many more, and a run would be over before its queue had formed.
                most = load or max(_FIRST_CLIENTS, len(requests) // 6)
                for contender in self.in_turn(repeat, name):
                    run_at = partial(self._closed_run, contender, requests, (name, self.seed, repeat))
                    runs = search(run_at, load or min(clients[contender.name], most), most, limits, load or 1)
                    kept = [run["clients"] for run in runs if run["within_limit"]]
                    clients[contender.name] = max(kept, default=1)
                    key = {"workload": name, "contender": contender.name, "repeat": repeat}
                    yield from (key | run for run in runs)

    def _closed_run(
        self, contender: Contender, requests: list[Request], purpose: object, clients: int
    ) -> Run:
        samples, run = self.measure(
            contender, asks_of(requests, contender, purpose, clients), clients=clients
        )
        return {"clients": clients, **run, **figures.of_samples(samples)}

    def _bearable_rate(self, requests: list[Request], name: str) -> float:
        """From a cold start, so that the slowest contender keeps up whatever it then reuses."""
        slowest_s = 0.0
        for contender in self.contenders:
            asks = asks_of(requests[:_CALIBRATION_REQUESTS], contender, "rate", name)
            started = contender.endpoint.now_s()
            contender.endpoint.send(asks, clients=_FIRST_CLIENTS)
            slowest_s = max(slowest_s, (contender.endpoint.now_s() - started) / len(asks))
        return _LOAD / slowest_s

    def arrivals(self, workloads: Mapping[str, Workload], per_s: float | None) -> Iterator[Run]:
        """All contenders get the same requests at the same times."""
        for name, workload in workloads.items():
            rate = per_s
            for repeat, pattern in product(range(self.repeats), ("steady", "burst")):
                requests = with_background(workload(self.scale, self.seed + repeat), self.scale)
                rate = rate or self._bearable_rate(requests, name)
                times_s = arrival_times(pattern, len(requests) - len(requests) // 4, rate, self.seed + repeat)
                for contender in self.in_turn(repeat, f"{name}, {pattern}"):
                    asks = asks_of(requests, contender, name, pattern, self.seed, repeat)
                    samples, run = self.measure(contender, asks, times_s=times_s)
                    key = {"workload": name, "contender": contender.name, "repeat": repeat}
                    yield (
                        key
                        | {"pattern": pattern, "offered_per_s": rate}
                        | run
                        | {
                            traffic: figures.of_samples([s for s in samples if s.background == background])
                            for traffic, background in (("interactive", False), ("background", True))
                        }
                    )

    def states(self, count: int, reroute: bool) -> Iterator[Run]:
        """Asks the same questions in each state, and compares the answers with those of no cache."""
        reference: list[Sample] = []
        for contender in sorted(self.contenders, key=lambda contender: contender.name != NO_CACHE):
            self.advance(f"States: {contender.name}")
            salt = _salt(contender, "questions", self.seed)
            asked = questions(count * self.repeats, self.scale.prompt_tokens, salt)
            answers = self._walk(contender, asked, reroute)
            if contender.name == NO_CACHE:
                reference = answers["cold"]
            for (state, samples), repeat in product(answers.items(), range(self.repeats)):
                part = slice(repeat * count, (repeat + 1) * count)
                yield {
                    "state": state,
                    "contender": contender.name,
                    "repeat": repeat,
                    "answers": _score(asked[part], samples[part], (reference or answers["cold"])[part]),
                    **figures.of_samples(samples[part]),
                }

    def _walk(
        self, contender: Contender, asked: list[QuizQuestion], reroute: bool
    ) -> dict[str, list[Sample]]:
        endpoint, scale = contender.endpoint, self.scale
        asks = [Ask(question.prompt, ANSWER_TOKENS) for question in asked]
        contender.reset()
        if contender.name == NO_CACHE:
            return {"cold": endpoint.send(asks)}
        twice = endpoint.send([ask for ask in asks for _ in range(2)])
        # Long prompts, since a policy may keep what was used twice for as long as there is room. Under
        # write_back the two pools hold different blocks, so the flood covers both.
        flood = (scale.gpu_tokens + scale.host_tokens) // scale.longest_tokens + 1
        endpoint.send(asks_of(strangers(flood, scale.longest_tokens, 1), contender, "flood", self.seed))
        answers = {"cold": twice[::2], "warm": twice[1::2], "evicted": endpoint.send(asks)}
        try:
            with contender.other_replica() if reroute else nullcontext() as other:
                if other:
                    self._warm_up(other, contender, "second")
                    answers["rerouted"] = other.send(asks)
        except (ServerError, Refusal) as error:  # there may be no room for it, and the rest still stands
            self.notes.append(f"No rerouted state for {contender.name}: {cause_of(error)}")
        return answers


def _score(
    asked: list[QuizQuestion], samples: list[Sample], reference: list[Sample]
) -> dict[str, dict[str, int]]:
    scores = {question.kind: {"asked": 0, "same": 0, "correct": 0} for question in asked}
    for question, sample, expected in zip(asked, samples, reference, strict=True):
        score = scores[question.kind]
        score["asked"] += 1
        score["same"] += not sample.error and sample.answer == expected.answer
        score["correct"] += question.answer in sample.answer
    return scores
