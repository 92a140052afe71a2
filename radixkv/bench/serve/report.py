"""A result as tables, for the terminal and for one HTML page that loads nothing and runs no script."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from radixkv.bench.serve.experiments import Run
from radixkv.bench.serve.figures import HIT_TIERS, PREFIXES, Spread, spread
from radixkv.bench.serve.summary import best_runs, grouped
from radixkv.bench.serve.tuning import as_option
from radixkv.config.errors import printable
from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes

UNKNOWN = "-"
Format = Callable[[float], str]
_WHOLE: Format = "{:,.0f}".format
_SHARE: Format = "{:.0%}".format
_RATIO: Format = "{:.2f}".format


class Table(NamedTuple):
    title: str
    note: str
    labels: Sequence[str]  # the headings of the columns that hold words
    figures: Sequence[str]
    rows: list[list[str]]


def _rate(per_s: float) -> str:
    return f"{per_s:,.1f}" if per_s >= 3 else f"{per_s:.2f}"


def _values(runs: Sequence[Run], path: str) -> list[float]:
    """The numbers at a dotted path, of the runs that have one."""
    *sections, name = path.split(".")
    for key in sections:
        runs = [run[key] for run in runs if run.get(key)]
    return [run[name] for run in runs if run.get(name) is not None]


def _median(runs: Sequence[Run], path: str, form: Format = _WHOLE) -> str:
    found = spread(_values(runs, path))
    return form(found["median"]) if found else UNKNOWN


def _ranged(found: Spread | None, form: Format = _WHOLE) -> str:
    if not found:
        return UNKNOWN
    low, middle, high = map(form, (found["min"], found["median"], found["max"]))
    return middle if low == high else f"{middle} ({low}\N{EN DASH}{high})"


def _p50_p95(runs: Sequence[Run], path: str) -> str:
    p50 = _median(runs, f"{path}.p50")
    return p50 if p50 == UNKNOWN else f"{p50} / {_median(runs, f'{path}.p95')}"


def _throughput_tables(result: JsonObject) -> Iterator[Table]:
    groups = grouped(best_runs(result["throughput"]), "workload", "contender")
    labels, setup = ["Workload", "Server"], result["setup"]
    yield Table(
        f"Throughput with p95 time to first token within {setup['limit_ms']:,g} ms",
        f"The limit on p99 is {setup['limit_p99_ms']:,.0f} ms, and on the mean later token "
        f"{setup['limit_token_ms']:,.0f} ms. Median and range of the repeats. "
        "Gains are ratios within a repeat. A repeat that broke a limit even with one client counts as 0. "
        "Bytes written are the kernel's count for a whole run, its warm-up included.",
        labels,
        [
            "Requests/s",
            "radixkv's gain",
            "To HiCache",
            "Clients",
            "p95, ms",
            "p99, ms",
            "Later token, ms",
            "CPU ms/request",
            "Recomputed tokens",
            "Written to disk",
        ],
        [
            [
                workload,
                server,
                _ranged(result["headline"][workload][server]["requests_per_s"], _rate),
                _ranged(result["headline"][workload][server]["radixkv_gain"], _RATIO),
                _ranged(result["headline"][workload][server]["ratio_to_hicache"], _RATIO),
                _ranged(spread(_values(runs, "clients"))),
                _median(runs, "first_token_ms.p95"),
                _median(runs, "first_token_ms.p99"),
                _median(runs, "later_token_ms"),
                _median(runs, "cpu_ms_per_request"),
                _median(runs, "recomputed_tokens"),
                _median(runs, "disk_written_bytes", format_bytes),
            ]
            for (workload, server), runs in groups.items()
        ],
    )
    yield Table(
        "Hits and latency at that throughput",
        "Hits are shares of all prompt tokens. Times to first token are p50 / p95 in ms: cold if most of the "
        "prompt was computed, local if the hit was all on the GPU, and else restored.",
        labels,
        ["Hits", *HIT_TIERS, *map(str.capitalize, PREFIXES), "End to end, p95", "Decode tokens/s"],
        [
            [
                *key,
                _median(runs, "hit_rate", _SHARE),
                *(_median(runs, f"hit_rate_by_tier.{tier}", _SHARE) for tier in HIT_TIERS),
                *(_p50_p95(runs, f"first_token_ms_by_prefix.{prefix}") for prefix in PREFIXES),
                _median(runs, "end_to_end_ms.p95"),
                _median(runs, "decode_tokens_per_s"),
            ]
            for key, runs in groups.items()
        ],
    )
    yield Table(
        "What moved at that throughput",
        "From /metrics. Host memory's bytes are those copied from and to the GPU. A dash is not counted.",
        [*labels, "Tier"],
        ["Written", "Read", "Evicted tokens", "Preemptions"],
        [
            [
                *key,
                tier,
                *(_median(runs, f"tiers.{tier}.{way}_bytes", format_bytes) for way in ("written", "read")),
                _median(runs, f"tiers.{tier}.evicted_tokens"),
                _median(runs, "preemptions") if tier == "gpu" else "",
            ]
            for key, runs in groups.items()
            for tier in runs[-1]["tiers"]
        ],
    )
    yield Table(
        "The GPU's time at that throughput",
        "Shares of the run; for the rest the GPU was idle. Where it waited for this machine's CPU, "
        "the run shows the machine and not the model.",
        labels,
        ["Prefill", "Decode", "Waiting for copies", "Waiting for the CPU"],
        [
            [*key, *(_median(runs, f"modelled.{cause}", _SHARE) for cause in runs[0]["modelled"])]
            for key, runs in groups.items()
            if result["modelled"]
        ],
    )


def _search_table(search: JsonObject | None) -> Table:
    return Table(
        "The search for HiCache's best flags",
        "Each trial is one repeat of every workload, and its rate is their geometric mean.",
        ["Flags", "Outcome"],
        ["Requests/s", "Workloads within the limits"],
        [
            [
                as_option(trial["flags"]),
                trial["error"] or ("chosen" if trial["flags"] == search["chosen"] else ""),
                _rate(trial["requests_per_s"]),
                str(trial["within_limit"]),
            ]
            for trial in search["trials"]
        ]
        if search
        else [],
    )


def _turns_table(runs: list[Run]) -> Table:
    return Table(
        "A quiet tenant beside a flood",
        "Times are the quiet tenant's p95 to the first token, in ms. Its limit is twice its time alone plus "
        "one prefill chunk. The rate counts both tenants, and should be at least 0.95 of that under fcfs.",
        ["Server"],
        ["Alone", "Beside the flood", "Limit", "Repeats within it", "Requests/s", "To fcfs"],
        [
            [
                *key,
                _median(repeats, "alone.first_token_ms.p95"),
                _ranged(spread(_values(repeats, "quiet.first_token_ms.p95"))),
                _median(repeats, "limit_ms"),
                f"{sum(_values(repeats, 'within_limit'))} of {len(repeats)}",
                _median(repeats, "requests_per_s", _rate),
                _ranged(spread(_values(repeats, "ratio_to_fcfs")), _RATIO),
            ]
            for key, repeats in grouped(runs, "contender").items()
        ],
    )


def _arrivals_table(runs: list[Run]) -> Table:
    return Table(
        "Steady and burst arrivals",
        "Times are in ms, from when a request was due. Background prompts are long and never return.",
        ["Workload", "Arrivals", "Server", "Traffic"],
        ["Offered/s", "Hits", "First token, p50", "First token, p95", "End to end, p95"],
        [
            [
                *key,
                traffic,
                _median(repeats, "offered_per_s", _rate),
                _median(repeats, f"{traffic}.hit_rate", _SHARE),
                _median(repeats, f"{traffic}.first_token_ms.p50"),
                _ranged(spread(_values(repeats, f"{traffic}.first_token_ms.p95"))),
                _median(repeats, f"{traffic}.end_to_end_ms.p95"),
            ]
            for key, repeats in grouped(runs, "workload", "pattern", "contender").items()
            for traffic in ("interactive", "background")
        ],
    )


def _states_table(runs: list[Run]) -> Table:
    def count(repeats: list[Run], kind: str) -> str:
        asked, same, correct = (
            sum(_values(repeats, f"answers.{kind}.{key}")) for key in ("asked", "same", "correct")
        )
        return f"{same} / {correct} / {asked}"

    return Table(
        "States of the cache",
        "The same questions, one at a time; times are in ms. Answers count as the same / correct / asked. "
        "The same means equal to the answer with no cache or, without that server, to the cold answer.",
        ["Server", "State"],
        ["Hits", *HIT_TIERS, "First token, p50", "p95", "Retrieval", "Code"],
        [
            [
                *key,
                _median(repeats, "hit_rate", _SHARE),
                *(_median(repeats, f"hit_rate_by_tier.{tier}", _SHARE) for tier in HIT_TIERS),
                _ranged(spread(_values(repeats, "first_token_ms.p50"))),
                _median(repeats, "first_token_ms.p95"),
                *(count(repeats, kind) for kind in ("retrieval", "code")),
            ]
            for key, repeats in grouped(runs, "contender", "state").items()
        ],
    )


def tables(result: JsonObject) -> list[Table]:
    made = [
        *_throughput_tables(result),
        _arrivals_table(result["arrivals"]),
        _states_table(result["states"]),
        _turns_table(result["turns"]),
        _search_table(result["hicache_search"]),
    ]
    label = " (modelled)" if result["modelled"] else ""
    return [table._replace(title=table.title + label) for table in made if table.rows]


def show(result: JsonObject) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    for table in tables(result):
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in [*table.labels, *table.figures]:
            drawn.add_column(heading, justify="left" if heading in table.labels else "right", overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(printable, row))
        console.print(table.title, style="bold")
        console.print(table.note, drawn, "", sep="\n")
    for note in result["notes"]:
        console.print(printable(note), soft_wrap=True)


def html(result: JsonObject) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.j2").render(
        result=result, tables=tables(result), rate_text=_rate
    )
