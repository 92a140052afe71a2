"""Stock SGLang, HiCache and radixkv side by side, with the same memory, and the verdict that follows.

Hits come from `CacheModel`. Times are estimated from them: a request takes the GPU for its prefill, for its
copies from host memory, and for its share of each decoding step. Nothing queues.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from radixkv.traces.engine import TYPICAL_TOKENS, EngineProfile

STOCK, HICACHE, EXACT, INT8 = "stock", "hicache", "radixkv", "radixkv-int8"
TITLES = {STOCK: "stock SGLang", HICACHE: "HiCache", EXACT: "radixkv", INT8: "radixkv with int8"}

# A cache is better than another if it gains this much throughput, or cuts the wait by both of these.
_LEAST_GAIN = 1.05
_LEAST_CUT, _LEAST_CUT_MS = 0.2, 50
_LARGEST_BATCH = 256


class Replica(NamedTuple):
    """What the estimates assume. The defaults are round figures for an 8B model on one large GPU."""

    bytes_per_token: int
    gpu_tokens: int  # of all groups
    groups: int = 1
    gpus: int = 1  # of one group
    prefill_tokens_per_s: float = 15_000
    attention_s: float = 0.0  # as in `EngineProfile`
    decode_tokens_per_s: float = 150  # of a request that runs alone
    gpu_memory_bytes_per_s: float = 2.8e12  # of one GPU
    host_memory_bytes_per_s: float = 20e9
    nvme_bytes_per_s: float = 5e9

    @classmethod
    def of(cls, engine: EngineProfile) -> "Replica":
        """With the speeds that the engine has measured."""
        usual = cls(engine.bytes_per_token, engine.gpu_tokens or 0, engine.groups, engine.tp_size)
        return usual._replace(
            prefill_tokens_per_s=engine.prefill_tokens_per_s or usual.prefill_tokens_per_s,
            attention_s=engine.attention_s,
            decode_tokens_per_s=engine.decode_tokens_per_s or usual.decode_tokens_per_s,
        )


@dataclass
class Work:
    """Sums over the requests that one cache has seen. They depend on no speed."""

    stored_bytes_per_token: int
    requests: int = 0
    prompt_tokens: int = 0
    prompt_pairs: float = 0.0  # of a token and an earlier one, which attention must visit
    hit_tokens: Counter[str] = field(default_factory=Counter)
    hit_pairs: float = 0.0
    decoded_tokens: int = 0
    decoded_pairs: float = 0.0

    def add_request(self, prompt_tokens: int, output_tokens: int) -> None:
        decoded = max(output_tokens - 1, 0)  # prefill gives the first
        self.requests += 1
        self.prompt_tokens += prompt_tokens
        self.prompt_pairs += prompt_tokens**2 / 2
        self.decoded_tokens += decoded
        self.decoded_pairs += decoded * (prompt_tokens + decoded / 2)

    def add_hit(self, tokens: Mapping[str, int]) -> None:
        self.hit_tokens.update(tokens)
        self.hit_pairs += sum(tokens.values()) ** 2 / 2


@dataclass(frozen=True)
class Estimate:
    hit_rate: float
    first_token_ms: float  # the mean, without queueing
    requests_per_s: float  # that one replica could serve at this hit rate
    decoding_share: float  # of the GPU's time


@dataclass(frozen=True)
class Comparison:
    estimates: dict[str, Estimate]
    choice: str  # one of their names
    verdict: str


class Setting(NamedTuple):
    """What the verdict needs to know besides the figures."""

    settings: str  # how it refers to radixkv's
    hicache_flags: str
    int8_is_on: bool = False
    is_full: bool = True  # whether the traffic has filled the GPU pool and host memory
    hicache_wear: str = ""  # a clause, if HiCache would write more than the drive is rated for
    repairs_gain: float = 0.0  # the share of prompt tokens that radixkv hits only by repairing prompts


def hicache_flags(gpu_tokens: int, host_tokens: int, *, with_disk: bool) -> str:
    """HiCache at its best, with a host pool of this size."""
    ratio = f"--hicache-ratio {max(round(host_tokens / max(gpu_tokens, 1), 2), 0.01):g}"
    disk = " --hicache-storage-backend file" if with_disk else ""
    return f"--enable-hierarchical-cache --hicache-write-policy write_back {ratio}{disk}"


def estimate(work: Work, replica: Replica) -> Estimate:
    token_s = max(1 / replica.prefill_tokens_per_s - replica.attention_s * TYPICAL_TOKENS / 2, 0)
    requests, prompt_tokens = max(work.requests, 1), max(work.prompt_tokens, 1)
    # A prompt's last token is always computed.
    computed_tokens = max(work.prompt_tokens - work.hit_tokens.total(), requests)
    computed_pairs = max(work.prompt_pairs - work.hit_pairs, prompt_tokens)
    gpu_s, disk_s = computed_tokens * token_s + computed_pairs * replica.attention_s, 0.0
    recompute_s = token_s + replica.attention_s * work.prompt_pairs / prompt_tokens
    copy_s = work.stored_bytes_per_token / replica.host_memory_bytes_per_s
    read_s = work.stored_bytes_per_token / replica.nvme_bytes_per_s
    gpu_s += work.hit_tokens["host-memory"] * min(copy_s, recompute_s)
    if read_s < recompute_s:  # the GPU serves others during a read, until the copy that ends it
        gpu_s += work.hit_tokens["nvme"] * min(copy_s, read_s)
        disk_s = work.hit_tokens["nvme"] * read_s
        waited_s = gpu_s + work.hit_tokens["nvme"] * max(read_s - copy_s, 0)
    else:
        waited_s = gpu_s = gpu_s + work.hit_tokens["nvme"] * recompute_s
    decode_s = _decode_s(work, replica, token_s)
    return Estimate(
        hit_rate=min(work.hit_tokens.total() / prompt_tokens, 1),
        first_token_ms=1000 * waited_s / requests,
        requests_per_s=requests / max((gpu_s + decode_s) / replica.groups, disk_s),
        decoding_share=decode_s / (gpu_s + decode_s),
    )


def _decode_s(work: Work, replica: Replica, token_s: float) -> float:
    """A step reads the weights once for as many requests as fit in the pool, and the KV of each."""
    if not work.decoded_tokens:
        return 0.0
    context_tokens = work.decoded_pairs / work.decoded_tokens
    batch = min(max(replica.gpu_tokens / replica.groups / context_tokens, 1), _LARGEST_BATCH)
    weights_s = max(1 / replica.decode_tokens_per_s / batch, token_s)
    kv_s = context_tokens * replica.bytes_per_token / (replica.gpu_memory_bytes_per_s * replica.gpus)
    return work.decoded_tokens * (weights_s + kv_s)


def compare(estimates: dict[str, Estimate], setting: Setting) -> Comparison:
    """Chooses the simplest cache that no other clearly beats. int8 is lossy, so it must be needed."""
    peer = HICACHE if HICACHE in estimates and _beats(estimates[HICACHE], estimates[STOCK]) else STOCK
    peers = [estimates[name] for name in (STOCK, HICACHE) if name in estimates]
    ours = [INT8] if setting.int8_is_on and INT8 in estimates else [EXACT, INT8]
    winners = (name for name in ours if name in estimates and all(_beats(estimates[name], p) for p in peers))
    choice = next(winners, peer)
    if choice == peer:
        sentence = _refusal(estimates, peer, setting)
    else:
        sentence = _adoption(estimates, choice, peer, setting)
    if (share := estimates[choice].decoding_share) > 0.5:
        advice = "FP8 KV (--kv-cache-dtype fp8_e4m3) and speculative decoding"
        sentence += f"; decoding is the limit, at {share:.0%} of the GPU's time, so look to {advice}"
    return Comparison(estimates, choice, f"{sentence}.")


def _beats(one: Estimate, other: Estimate) -> bool:
    cut_ms = other.first_token_ms - one.first_token_ms
    is_sooner = cut_ms >= max(_LEAST_CUT * other.first_token_ms, _LEAST_CUT_MS)
    return one.requests_per_s >= other.requests_per_s * (1 if is_sooner else _LEAST_GAIN)


def _refusal(estimates: dict[str, Estimate], peer: str, setting: Setting) -> str:
    so_far = "" if setting.is_full else " on this traffic, which is too little to fill that memory"
    if peer == STOCK:
        return f"Don't adopt radixkv for speed: stock SGLang does about as well{so_far}"
    is_ahead = all(_beats(estimates[HICACHE], estimates[name]) for name in (EXACT, INT8) if name in estimates)
    return (
        f"Don't adopt radixkv for speed: SGLang's own HiCache ({setting.hicache_flags}) does "
        f"{'better' if is_ahead else 'about as well'} with the same memory{so_far}{setting.hicache_wear}"
    )


def _adoption(estimates: dict[str, Estimate], choice: str, peer: str, setting: Setting) -> str:
    ours, theirs = estimates[choice], estimates[peer]
    gain = (
        f"an estimated {ours.requests_per_s / theirs.requests_per_s:.2f} times {TITLES[peer]}'s throughput, "
        f"and a first token in {duration(ours.first_token_ms)} instead of {duration(theirs.first_token_ms)}"
    )
    if setting.repairs_gain >= 0.01:
        gain += f" (its repairs of prompts add {100 * setting.repairs_gain:.0f} points of hit rate)"
    if choice == INT8 and not setting.int8_is_on:
        return (
            f"Adopt radixkv only if you accept lossy KV, with {setting.settings} and `compression: int8`, "
            f"for {gain}, since without it {TITLES[peer]} does about as well"
        )
    return f"Adopt radixkv with {setting.settings}, for {gain}"


def duration(ms: float) -> str:
    return f"{ms / 1000:,.1f} s" if ms >= 10_000 else f"{ms:,.0f} ms"


COLUMNS = ("Estimated, with the same memory", "Hit rate", "First token", "Requests/s", "Decoding")


def rows(estimates: Mapping[str, Estimate]) -> list[tuple[str, ...]]:
    """The cells under COLUMNS."""
    return [
        (
            TITLES[name] + (" (write_back)" if name == HICACHE else ""),
            f"{found.hit_rate:.1%}",
            duration(found.first_token_ms),
            f"{found.requests_per_s:,.{2 if found.requests_per_s >= 1 else 3}f}",
            f"{found.decoding_share:.0%}",
        )
        for name, found in estimates.items()
    ]
