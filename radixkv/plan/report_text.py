"""A plan in words and table cells, shared by the terminal and the page."""

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.size import format_bytes
from radixkv.plan.options import Option
from radixkv.plan.sizing import Plan
from radixkv.traces.engine import POOL_FLAG

COLUMNS = (
    "Tiers",
    "Size",
    "Hit rate",
    "Prefill saved, h/day",
    "Saved, $/month",
    "Net, $/month",
    "Drive writes/day",
)
CURVE_NAMES = {
    "gpu": "gpu alone",
    "host-memory": "gpu + host-memory",
    "nvme": "gpu + nvme",
    "nvme-unlimited-writes": "gpu + nvme, no write limit",
}


def money(amount: float) -> str:
    return f"{'-' if round(amount, 2) < 0 else ''}${abs(amount):,.{2 if 0 < abs(amount) < 100 else 0}f}"


def _span(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.3g} seconds"


def summary(plan: Plan) -> list[str]:
    source = "measured" if plan.today_measured else "simulated: LRU in the GPU pool alone"
    replicas = plan.assumptions.replicas
    stage = f"The stage has {replicas} replicas. Sizes are for each, and hours and money for all."
    return [
        *([stage] if replicas > 1 else []),
        f"{plan.requests:,} requests over {_span(plan.duration_s)}: {plan.prompt_tokens:,} prompt tokens, "
        f"{format_bytes(plan.distinct_bytes)} of distinct KV.",
        f"Hit rate today: {plan.today_hit_rate:.1%} ({source}). With no eviction: {plan.best_hit_rate:.1%}.",
    ]


def rows(plan: Plan) -> list[tuple[list[str], bool]]:
    """Each row's cells under COLUMNS, and whether it is the recommended one."""
    named = [(CURVE_NAMES[name], option) for name, curve in plan.curves.items() for option in curve]
    if plan.both_tiers:
        named.append(("gpu + host-memory + nvme", plan.both_tiers))
    return [
        (_cells(name, option), option == plan.recommended and name != CURVE_NAMES["nvme-unlimited-writes"])
        for name, option in named
    ]


def _cells(name: str, option: Option) -> list[str]:
    sizes = list(option.size_bytes.values())
    return [
        name,
        " + ".join(map(format_bytes, sizes[1:] or sizes)),
        f"{option.hit_rate:.1%}",
        f"{option.prefill_hours_saved_per_day:z,.1f}",
        f"{option.saved_per_month:z,.0f}",
        f"{option.net_per_month:z,.0f}",
        f"{option.drive_writes_per_day:,.2f}" if "nvme" in option.size_bytes else "",
    ]


def _outcome(option: Option) -> str:
    lower = [f"{name} {format_bytes(size)}" for name, size in option.size_bytes.items() if name != "gpu"]
    return f"{option.hit_rate:.1%} and {money(option.net_per_month)} net ({', '.join(lower) or 'gpu alone'})"


def recommendation(plan: Plan) -> list[str]:
    best = plan.recommended
    tiers = ", ".join(
        f"{name} {format_bytes(size)} ({best.tier_hit_rates[name]:.1%})"
        for name, size in best.size_bytes.items()
    )
    lines = [
        f"Simulated hit rate {best.hit_rate:.1%}, from {tiers}.",
        f"That saves {best.prefill_hours_saved_per_day:z,.1f} of today's "
        f"{plan.today_prefill_hours_per_day:,.1f} hours of prefill a day, "
        f"worth {money(best.saved_per_month)} a month. "
        f"The lower tiers cost {money(best.cost_per_month)}, which leaves {money(best.net_per_month)}.",
    ]
    for tier, verdict in plan.verdicts.items():
        if verdict is None:
            lines.append(f"{tier} was not tried: --max-{tier} leaves too little room.")
            continue
        lines.append(
            f"{tier} {'earns' if verdict.earns_its_place else 'does not earn'} its place. "
            f"With it at best: {_outcome(verdict.best_with)}. Without: {_outcome(verdict.best_without)}."
        )
    if "nvme" in best.size_bytes:
        lines.append(
            f"The drive takes {format_bytes(best.nvme_bytes_written_per_day)} a day: "
            f"{best.drive_writes_per_day:.2f} drive writes."
        )
    return lines


def cautions(plan: Plan) -> list[str]:
    assumed, best = plan.assumptions, plan.recommended
    notes = list(plan.trace_notes)
    if plan.recorded and not plan.today_measured:
        notes.append(
            "Today's hit rate is simulated, since the GPU pool of the server that recorded the trace is not "
            "this plan's, or is not known. Give that pool with --gpu-size to use the server's own hits."
        )
    if assumed.room_is_the_servers:
        notes.append(
            "Only sizes that fit the server's machine were tried. To plan for other hardware, give "
            "--max-host-memory and --max-nvme."
        )
    if assumed.bytes_per_resume_point:
        notes.append(
            "This model can continue only from a resume point, so it reaches less than the rate with no "
            "eviction. Sizes include the points, and memory is taken to be split as SGLang does by default."
        )
    if plan.distinct_bytes / assumed.replicas < 2 * max(best.size_bytes.values()):
        notes.append(
            "This trace is too short to fill the largest tier twice, so it cannot show reuse over longer "
            "gaps. A longer one may justify more room."
        )
    if plan.today_measured and best.hit_rate < plan.today_hit_rate:
        notes.append("The simulation starts empty, while the server had blocks from before the trace began.")
    if plan.today_prefill_hours_per_day > 24 * assumed.replicas:
        notes.append(
            f"Today's prefill would keep {plan.today_prefill_hours_per_day / 24:.1f} replicas busy. "
            "The plan treats all traffic as one cache, so its sizes are totals."
        )
    for tier, bytes_per_s in (
        ("host-memory", assumed.host_memory_bytes_per_s),
        ("nvme", assumed.nvme_bytes_per_s),
    ):
        if bytes_per_s / assumed.bytes_per_token <= assumed.prefill_tokens_per_s:
            notes.append(f"Reading from {tier} is slower than prefill, so its hits save nothing.")
    free = max(plan.curves["nvme-unlimited-writes"], key=lambda option: option.net_per_month, default=None)
    if (
        free
        and free.net_per_month > best.net_per_month + abs(best.net_per_month) / 100
        and free.drive_writes_per_day > assumed.drive_writes_per_day
    ):
        notes.append(
            f"The write budget holds nvme back. With none, {format_bytes(free.size_bytes['nvme'])} "
            f"would reach {free.hit_rate:.1%}, at {free.drive_writes_per_day:,.1f} drive writes a day; "
            "that wear is not priced."
        )
    return notes


def assumptions(plan: Plan) -> list[tuple[str, str, str]]:
    """What, its value, and the option that sets it."""
    assumed = plan.assumptions
    point = ("Resume point", format_bytes(assumed.bytes_per_resume_point), "--model")
    return [
        ("KV per token", f"{assumed.bytes_per_token:,} bytes", "--model, --dtype, --kv-cache-dtype"),
        *([point] if assumed.bytes_per_resume_point else []),
        ("Compression", assumed.compression, "--compression"),
        ("GPUs in a replica", str(assumed.gpus), "--tp-size"),
        ("GPU pool", f"{format_bytes(assumed.gpu_bytes)}, {assumed.gpu_tokens:,} tokens", "--gpu-size"),
        ("Most host memory", format_bytes(assumed.max_host_memory_bytes), "--max-host-memory"),
        ("Most NVMe", format_bytes(assumed.max_nvme_bytes), "--max-nvme"),
        ("Prefill speed", f"{assumed.prefill_tokens_per_s:,.0f} tokens/s", "--prefill-tokens-per-s"),
        ("Decoding speed", f"{assumed.decode_tokens_per_s:,.0f} tokens/s", "--decode-tokens-per-s"),
        ("GPU memory speed", f"{assumed.gpu_memory_bytes_per_s / 1e9:,.0f} GB/s", "--gpu-memory-speed"),
        ("Host memory to GPU", f"{assumed.host_memory_bytes_per_s / 1e9:.3g} GB/s", "--host-memory-speed"),
        ("NVMe to GPU", f"{assumed.nvme_bytes_per_s / 1e9:.3g} GB/s", "--nvme-speed"),
        ("Drive writes a day", f"at most {assumed.drive_writes_per_day:g}", "--drive-writes-per-day"),
        ("GPU price", f"${assumed.gpu_hour_price:g} an hour", "--gpu-hour-price"),
        ("Host memory price", f"${assumed.host_memory_gib_month_price:g} a GiB-month", "--host-memory-price"),
        ("NVMe price", f"${assumed.nvme_gib_month_price:g} a GiB-month", "--nvme-price"),
    ]


def _exact(size_bytes: int) -> str:
    units = {
        "TiB": 2**40,
        "TB": 10**12,
        "GiB": 2**30,
        "GB": 10**9,
        "MiB": 2**20,
        "MB": 10**6,
        "KiB": 2**10,
        "B": 1,
    }
    return next(f"{size_bytes // scale}{unit}" for unit, scale in units.items() if size_bytes % scale == 0)


def config_block(plan: Plan) -> str:
    """The `kv-cache` section. It sets nothing that one of the recorded server's flags sets too."""
    assumed, sizes = plan.assumptions, plan.recommended.size_bytes
    lines = ["kv-cache:", "  mode: prod", f"  tiers: [{', '.join(sizes)}]"]
    flag_sizes_pool = POOL_FLAG in assumed.server_flags and (
        assumed.gpu_size_as_recorded or not assumed.gpu_size_known
    )
    if refused := [f"--{name}" for name in assumed.server_flags if name != POOL_FLAG or not flag_sizes_pool]:
        lines.append(f"  # These settings take the place of SGLang's {', '.join(refused)}; leave those out.")
    if plan.recorded and plan.block_tokens != DEFAULT_BLOCK_TOKENS:
        lines.append(f"  block-size: {plan.block_tokens}")
    if assumed.compression != "none" and len(sizes) > 1:
        lines.append(f"  compression: {assumed.compression}")
    if assumed.gpu_size_known and not flag_sizes_pool:
        lines.append(f"  gpu: {{size: {assumed.gpu_tokens} tokens}}")
    else:
        lines.append(f"  # SGLang sizes the GPU pool; this plan assumed {format_bytes(sizes['gpu'])}.")
    if "host-memory" in sizes:
        lines.append(f"  host-memory: {{size: {_exact(sizes['host-memory'])}}}")
    if "nvme" in sizes:
        lines += [
            "  nvme:",
            "    path: ./kv  # a folder on the drive",
            f"    size: {_exact(sizes['nvme'])}",
            f"    drive-writes-per-day: {plan.assumptions.drive_writes_per_day:g}",
        ]
    return "\n".join(lines) + "\n"
