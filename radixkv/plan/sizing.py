"""Sizing: simulate each tier at several sizes, and choose what saves the most money."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from radixkv.config.geometry import STAGING_RATIO
from radixkv.config.size import format_bytes
from radixkv.plan.options import DAY_S, Assumptions, Option, Sizes, Traffic, span_s
from radixkv.plan.sweep import Run, sweep
from radixkv.shadow import comparison
from radixkv.shadow.comparison import EXACT, HICACHE, INT8, STOCK, Comparison
from radixkv.shadow.simulator import Result
from radixkv.traces.engine import EngineProfile
from radixkv.traces.lines import Progress
from radixkv.traces.request import Trace

_CURVE_SIZES = 6  # the most that are tried for a lower tier
_FULL_RATE_MARGIN = 2  # a budget this far above the mean write rate also covers its bursts


@dataclass(frozen=True)
class TierVerdict:
    earns_its_place: bool
    best_with: Option
    best_without: Option


@dataclass(frozen=True)
class Plan:
    assumptions: Assumptions
    requests: int
    prompt_tokens: int
    block_tokens: int
    duration_s: float
    distinct_bytes: int
    best_hit_rate: float  # of a cache that never evicts
    today_hit_rate: float
    today_measured: bool  # else simulated: LRU in the GPU pool alone
    today_prefill_hours_per_day: float
    curves: dict[str, list[Option]]  # a lower tier's curve is of that tier alone beneath the GPU
    both_tiers: Option | None
    recommended: Option
    verdicts: dict[str, TierVerdict | None]  # None: the limit leaves too little to try
    recorded: bool  # by a server, whose page size is then `block_tokens`
    trace_notes: list[str]
    skipped_lines: int
    comparison: Comparison  # at the recommended sizes


def at_rate(traces: list[Trace], requests_per_s: float) -> list[Trace]:
    """The same requests, with the gaps between them scaled to give this mean rate over all the traces."""
    first_s, old_span_s = min(trace.requests[0].time_s for trace in traces), span_s(traces)
    gaps = sum(map(len, traces)) - 1

    def scaled(trace: Trace) -> Trace:
        places = [(r.time_s - first_s) / old_span_s * gaps if old_span_s else n for n, r in enumerate(trace)]
        times_s = (at / requests_per_s for at in places)
        requests = [
            replace(r, time_s=time_s, repaired=r.repaired and replace(r.repaired, time_s=time_s))
            for r, time_s in zip(trace, times_s, strict=True)
        ]
        return replace(trace, requests=requests, timed=True, ambiguous_times=False)

    return [scaled(trace) for trace in traces]


def make_plan(
    traces: list[Trace],
    engine: EngineProfile,
    assumed: Assumptions,
    jobs: int = 1,
    progress: Progress = lambda _: None,
) -> Plan:
    """Plans for one trace of each replica. Raises ValueError if they are not enough for a plan."""
    _check(traces, assumed)
    exact, packed = (engine.layout(traces[0].block_tokens, int8=int8) for int8 in (False, True))
    layout = packed if assumed.compression == "int8" else exact
    traffic = Traffic([trace.in_prod() for trace in traces], layout, assumed)
    has_repairs = any(request.repaired for trace in traces for request in trace)
    as_sent = Traffic(traces, exact, assumed) if has_repairs else traffic.with_layout(exact)
    gpu = assumed.gpu_bytes
    grids = _grids(traffic)
    stock = as_sent.run(Sizes(gpu), is_sglangs=True)
    cached = [r.engine_cached_tokens for r in traffic.requests if r.engine_cached_tokens is not None]
    recorded = len(cached) == len(traffic.requests)
    # Hits that were measured with another pool would credit the tiers with what the pool's size does.
    measured = recorded and assumed.gpu_size_as_recorded
    runs = [traffic.run(sizes) for grid in grids.values() for sizes in grid] + [stock]
    results = sweep(traces, runs, jobs, lambda done: progress(done * 0.8))
    today = sum(cached) / as_sent.prompt_tokens if measured else as_sent.hit_rate(results[stock])

    def simulated(runs: list[Run]) -> list[Result]:
        if new := [run for run in runs if run not in results]:
            results.update(sweep(traces, new, jobs, lambda _: None))
        return [results[run] for run in runs]

    def option(sizes: Sizes) -> Option:
        return traffic.option(sizes, results[traffic.run(sizes)], today)

    curves = {name: [option(sizes) for sizes in grid] for name, grid in grids.items()}
    pairs = _promising_pairs(traffic, curves, today)
    simulated([traffic.run(sizes) for sizes in pairs])
    both = [option(sizes) for sizes in pairs]
    options = [option(Sizes(gpu)), *curves["host-memory"], *curves["nvme"], *both]
    if assumed.room_is_the_servers:  # a disk alone still needs a host pool
        options = [o for o in options if Sizes.of(o.size_bytes).host_pool <= assumed.max_host_memory_bytes]
    ours = {EXACT: traffic.with_layout(exact)} | (
        {INT8: traffic.with_layout(packed)} if packed.packed else {}
    )
    return Plan(
        assumptions=assumed,
        requests=len(traffic.requests),
        prompt_tokens=traffic.prompt_tokens,
        block_tokens=layout.block_tokens,
        duration_s=traffic.duration_s,
        distinct_bytes=traffic.distinct_bytes,
        best_hit_rate=traffic.best_hit_rate,
        today_hit_rate=today,
        today_measured=measured,
        today_prefill_hours_per_day=traffic.hours_per_day(1 - today, assumed.prefill_tokens_per_s),
        curves=curves,
        both_tiers=_best(both) if both else None,
        recommended=_best(options),
        verdicts={tier: _verdict(tier, options) for tier in ("host-memory", "nvme")},
        recorded=recorded,
        trace_notes=[note for trace in traces for note in trace.notes],
        skipped_lines=sum(trace.skipped_lines for trace in traces),
        comparison=_compare(Sizes.of(_best(options).size_bytes), as_sent, ours, simulated),
    )


def _compare(
    sizes: Sizes, as_sent: Traffic, ours: dict[str, Traffic], simulated: Callable[[list[Run]], list[Result]]
) -> Comparison:
    """Gives each cache the same bytes. With the GPU alone, HiCache and int8 have nothing to work with."""
    assumed = as_sent.assumed
    caches = {STOCK: (as_sent, as_sent.run(Sizes(sizes.gpu), is_sglangs=True))}
    if sizes.host_pool:
        caches[HICACHE] = as_sent, as_sent.run(sizes._replace(host_memory=sizes.host_pool), is_sglangs=True)
    caches |= {
        name: (seen, seen.run(sizes)) for name, seen in ours.items() if sizes.host_pool or name == EXACT
    }
    results = dict(zip(caches, simulated([run for _, run in caches.values()]), strict=True))
    wear, rated = "", assumed.drive_writes_per_day
    if sizes.nvme and (writes := as_sent.written_per_day(results[HICACHE]) / sizes.nvme) > rated:
        wear = f", though at {writes:,.1f} drive writes a day, where radixkv keeps to {rated:g}"
    setting = comparison.Setting(
        settings="the settings above",
        hicache_flags=comparison.hicache_flags(sizes.gpu, sizes.host_pool, with_disk=bool(sizes.nvme)),
        int8_is_on=assumed.compression == "int8",
        is_full=as_sent.useful_bytes("gpu") > sizes.gpu + sizes.host_pool,
        hicache_wear=wear,
    )
    estimates = {
        name: comparison.estimate(seen.work(results[name]), assumed.replica)
        for name, (seen, _) in caches.items()
    }
    return comparison.compare(estimates, setting)


def _check(traces: list[Trace], assumed: Assumptions) -> None:
    first, requests = traces[0], [request for trace in traces for request in trace]
    size = first.block_tokens
    if len(requests) < 2 or not any(len(request.ids) and request.input_tokens for request in requests):
        raise ValueError("a plan needs at least two requests, and a prompt that fills a block")
    if first.ambiguous_times:
        raise ValueError("the timestamps could count seconds or milliseconds; give --time-unit s or ms")
    if not first.timed or span_s(traces) < 1e-3:
        raise ValueError("the trace does not say how fast requests came; give --requests-per-s")
    misfits = [r for r in requests if abs(r.input_tokens / size - len(r.ids)) > 1]
    if len(misfits) > len(requests) / 2:
        raise ValueError(
            f"blocks are not {size} tokens long here: a prompt of {misfits[0].input_tokens:,} "
            f"tokens has {len(misfits[0].ids):,}; give --block-tokens"
        )
    if assumed.gpu_bytes < (block_bytes := assumed.memory_bytes_per_token * size):
        raise ValueError(f"--gpu-size is less than one block of this trace, {format_bytes(block_bytes)}")


def _grids(traffic: Traffic) -> dict[str, list[Sizes]]:
    assumed = traffic.assumed
    gpu = assumed.gpu_bytes
    block_bytes = traffic.block_bytes("gpu")
    most_host, most_nvme = assumed.max_host_memory_bytes, assumed.max_nvme_bytes
    most_host *= most_host >= max(gpu / 8, block_bytes)
    most_nvme *= most_nvme > gpu * STAGING_RATIO  # a smaller disk would hold little that memory does not
    # A drive larger than all the blocks still helps, since its write budget grows with it.
    days_of_writes = traffic.duration_s / DAY_S * assumed.drive_writes_per_day
    useful_nvme = traffic.useful_bytes("nvme") * max(1, _FULL_RATE_MARGIN / days_of_writes)
    hosts = _ladder(max(gpu / 4, block_bytes), traffic.useful_bytes("host-memory"), most_host)
    drives = _ladder(gpu * 3, useful_nvme, most_nvme)
    return {
        "gpu": [Sizes(size) for size in (gpu // 2, gpu, gpu * 2) if size >= block_bytes],
        "host-memory": [Sizes(gpu, size) for size in hosts],
        "nvme": [Sizes(gpu, 0, size) for size in drives],
        "nvme-unlimited-writes": [Sizes(gpu, 0, size, write_budget=False) for size in drives],
    }


def _ladder(above_bytes: float, useful_bytes: float, limit_bytes: int) -> list[int]:
    """Powers of two, up to the first that is large enough, or else to the limit itself."""
    if not limit_bytes:
        return []
    sizes = [min(1 << int(above_bytes).bit_length(), limit_bytes)]
    while sizes[-1] < min(useful_bytes, limit_bytes):
        sizes.append(min(sizes[-1] * 2, limit_bytes))
    picked = {round(step * (len(sizes) - 1) / (_CURVE_SIZES - 1)) for step in range(_CURVE_SIZES)}
    return [sizes[index] for index in sorted(picked)]


def _promising_pairs(traffic: Traffic, curves: dict[str, list[Option]], today: float) -> list[Sizes]:
    """Guesses each pair of lower tiers from their curves, so that only the best guesses need simulating.

    A disk that takes every write holds what host memory does, and one that takes few may hold other blocks
    altogether. The best pair under each of the two views is returned.
    """
    guesses: dict[bool, list[tuple[float, Sizes]]] = {True: [], False: []}
    for host in curves["host-memory"]:
        for disk in curves["nvme"]:
            sizes = Sizes(host.size_bytes["gpu"], host.size_bytes["host-memory"], disk.size_bytes["nvme"])
            # A read from the disk must fit in host memory, and a prompt may be as long as the GPU pool.
            if not sizes.gpu <= sizes.host_memory < sizes.nvme:
                continue
            apart = min(disk.tier_hit_rates["nvme"], traffic.best_hit_rate - host.hit_rate)
            for overlap, added in ((True, max(disk.hit_rate - host.hit_rate, 0)), (False, apart)):
                guess = traffic.priced(sizes, host.tier_hit_rates | {"nvme": added}, today, 0)
                guesses[overlap].append((guess.net_per_month, sizes))
    return list(dict.fromkeys(max(found)[1] for found in guesses.values() if found))


def _best(options: list[Option]) -> Option:
    """The option that saves the most, to the cent. A tie goes to the earlier, simpler one."""
    return max(options, key=lambda option: round(option.net_per_month, 2))


def _verdict(tier: str, options: list[Option]) -> TierVerdict | None:
    having = [option for option in options if tier in option.size_bytes]
    if not having:
        return None
    with_it, without = _best(having), _best([option for option in options if tier not in option.size_bytes])
    return TierVerdict(with_it is _best(options), with_it, without)
