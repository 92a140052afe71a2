"""The command line of `radixkv bench serve`."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.decorators import FC

from radixkv.bench.serve import contenders, report, stand_in, text
from radixkv.bench.serve.agenda import Agenda
from radixkv.bench.serve.comparison import Comparison
from radixkv.bench.serve.experiments import Limits
from radixkv.bench.serve.workloads import GENERATED, Scale, Workload, replayed
from radixkv.config.flags import canonical, without_secrets
from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu
from radixkv.harness import options
from radixkv.harness.server import merged
from radixkv.traces.reader import TraceError, read_trace

_PARTS = ("throughput", "arrivals", "states", "rerouting")
_FEWEST_REQUESTS = 8
_LEAST_DISK_MIB = 16
_MAX_RUN_TOKENS = 200_000_000  # a run's text is held in memory
_MAX_HOST_PROMPTS = 20_000


class _Preset(NamedTuple):
    requests: int
    prompt_tokens: int
    repeats: int
    questions: int
    limit_ms: int


class _Options(NamedTuple):
    """The command line. None stands for the preset's value."""

    preset: str
    only: tuple[str, ...]
    workload: tuple[str, ...]
    trace: tuple[Path, ...]
    model: str | None
    modelled_gpu: bool
    limit_ms: int | None
    limit_p99_ms: int | None
    limit_token_ms: int | None
    clients: int | None
    rate: float | None
    requests: int | None
    prompt_tokens: int | None
    new_tokens: int
    gpu_tokens: int | None
    host_tokens: int | None
    disk_mib: int | None
    repeats: int | None
    seed: int
    server: tuple[str, ...]
    hicache: list[JsonObject]
    radixkv: list[JsonObject]
    flags: JsonObject
    scratch: Path | None


_PRESETS = {"quick": _Preset(40, 512, 2, 4, 1000), "full": _Preset(320, 1024, 3, 8, 2000)}
# A prompt stands for 100,000 tokens, as a coding agent's has, and takes 7 s when it is cold.
_MODELLED_PRESETS = {"quick": _Preset(160, 4096, 1, 0, 30_000), "full": _Preset(480, 4096, 3, 0, 30_000)}


def _choices(name: str, choices: tuple[str, ...], help: str) -> Callable[[FC], FC]:
    return click.option(name, type=click.Choice(choices, case_sensitive=False), multiple=True, help=help)


def _number(name: str, low: int, high: int, help: str, default: int | None = None) -> Callable[[FC], FC]:
    return click.option(name, type=click.IntRange(low, high), default=default, show_default=True, help=help)


def _groups(flags: JsonObject) -> int:
    """The data-parallel groups of each server."""
    sizes = [value for name, value in flags.items() if canonical(name) in ("dp-size", "attn-dp-size")]
    if not all(re.fullmatch("[1-9][0-9]{0,3}", str(size)) for size in sizes):
        raise options.Refusal("dp-size must be a whole number from 1 to 9,999")
    return max(map(int, sizes), default=1)


def _scale(preset: _Preset, given: _Options) -> Scale:
    prompt_tokens = given.prompt_tokens or preset.prompt_tokens
    gpu_tokens = given.gpu_tokens or 4 * prompt_tokens
    requests, host_tokens = given.requests or preset.requests, given.host_tokens or 2 * gpu_tokens
    if gpu_tokens < 4 * max(prompt_tokens, 4 * given.new_tokens):
        raise options.Refusal(
            "--gpu-tokens must be at least 4 times --prompt-tokens and 16 times --new-tokens"
        )
    if requests * prompt_tokens > _MAX_RUN_TOKENS:
        raise options.Refusal(f"--requests times --prompt-tokens is over the limit of {_MAX_RUN_TOKENS:,}")
    if host_tokens > _MAX_HOST_PROMPTS * prompt_tokens:
        raise options.Refusal(
            f"--host-tokens is over the limit of {_MAX_HOST_PROMPTS:,} times --prompt-tokens"
        )
    sizes = requests, prompt_tokens, given.new_tokens, gpu_tokens, host_tokens
    return Scale(*sizes, _groups(given.flags), given.modelled_gpu)


def _workloads(given: _Options, scale: Scale, repeats: int) -> dict[str, Workload]:
    chosen = {name: GENERATED[name] for name in given.workload}
    tokens_each = stand_in.gpu_of(scale).tokens_each if scale.modelled else None
    for path in dict.fromkeys(given.trace):
        try:
            trace = read_trace(path, model=None if options.is_seeded(given.model or "") else given.model)
            workload = replayed(trace, tokens_each)
        except TraceError as error:
            raise options.Refusal(str(error)) from None
        if any(len(workload(scale, given.seed + repeat)) < _FEWEST_REQUESTS for repeat in range(repeats)):
            raise options.Refusal(
                f"{path} gives fewer than {_FEWEST_REQUESTS} requests of two blocks or more"
            )
        chosen[str(path) if path.name in chosen else path.name] = workload
    return chosen or dict(GENERATED)


def _check_modelled(given: _Options) -> None:
    if given.model:
        raise options.Refusal("--modelled-gpu has a model of its own; leave out --model")
    if {"states", "rerouting"} & {*given.only}:
        raise options.Refusal("--modelled-gpu gives no real answers, which states and rerouting compare")
    if has_gpu():
        raise options.Refusal("--modelled-gpu runs on the CPU; hide the GPUs with CUDA_VISIBLE_DEVICES=''")
    if any(flags.get("hicache-storage-backend") not in (None, "file") for flags in given.hicache):
        raise options.Refusal("--modelled-gpu models a disk only for HiCache's `file` back end")


def _agenda(given: _Options) -> Agenda:
    if given.modelled_gpu:
        _check_modelled(given)
    preset, parts = (
        (_MODELLED_PRESETS if given.modelled_gpu else _PRESETS)[given.preset],
        given.only or _PARTS,
    )
    limits = Limits.around(given.limit_ms or preset.limit_ms)
    if given.rate is not None and math.isnan(given.rate):
        raise options.Refusal("--rate must be a number")
    scale, repeats = _scale(preset, given), given.repeats or preset.repeats
    workloads = _workloads(given, scale, repeats)
    quick = given.preset == "quick"
    arriving = dict([*workloads.items()][-1:]) if quick else workloads
    return Agenda(
        scale,
        Limits(
            limits.p95_ms, given.limit_p99_ms or limits.p99_ms, given.limit_token_ms or limits.later_token_ms
        ),
        seed=given.seed,
        repeats=repeats,
        clients=given.clients,
        rate_per_s=given.rate,
        throughput=workloads if "throughput" in parts else {},
        arrivals=arriving if "arrivals" in parts else {},
        brief_arrivals=quick,
        questions=preset.questions if "states" in parts or "rerouting" in parts else 0,
        reroute="rerouting" in parts,
        turns="turns" in parts,
    )


def _against_url(agenda: Agenda, urls: tuple[str, ...], given: _Options) -> JsonObject:
    for name in ("server", "hicache", "radixkv", "disk_mib", "scratch", "modelled_gpu"):
        if getattr(given, name) or (name == "disk_mib" and given.disk_mib == 0):
            raise options.Refusal(f"--{name.replace('_', '-')} is for servers started here, not for a URL")
    if agenda.turns:
        raise options.Refusal("--only turns is for servers started here, not for a URL")
    if len(urls) > 2:
        raise options.Refusal("give one URL, or two for replicas of one model")
    server = contenders.UrlContender(urls, given.model)
    notes = [
        f"The workloads assume pools of {agenda.scale.gpu_tokens:,} and {agenda.scale.host_tokens:,} tokens; "
        "give the server's own with --gpu-tokens and --host-tokens, or nothing may be evicted."
    ]
    if agenda.reroute and len(urls) == 1:
        notes.append("No rerouted state: that needs a second replica's URL.")
    return agenda.result(agenda.measure([server]), {"model": server.endpoint.model}, notes)


def _side_by_side(agenda: Agenda, given: _Options) -> JsonObject:
    scale = agenda.scale
    names = [name for name in contenders.NAMES if name in (given.server or contenders.NAMES)]
    for name in ("hicache", "radixkv"):
        if getattr(given, name) and name not in names:
            raise options.Refusal(f"--{name} changes a server that --server leaves out")
    disk_mib = given.disk_mib
    if disk_mib is None:
        disk_mib = stand_in.disk_mib(scale) if scale.modelled else scale.host_tokens // 8
    elif 0 < disk_mib < _LEAST_DISK_MIB:
        raise options.Refusal(f"--disk-mib must be at least {_LEAST_DISK_MIB}, or 0 for no disk")
    model = stand_in.NAME if scale.modelled else given.model or "seeded"
    with options.scratch_folder(given.scratch, "serve") as folder:
        base = _base_settings(model, scale, given.flags, folder)
        comparison = Comparison(agenda, base, folder, disk_mib, at_once=not has_gpu())
        setup = {"model": model, "flags": without_secrets(given.flags)}
        return comparison.run(names, given.hicache, given.radixkv, setup)


def _base_settings(model: str, scale: Scale, flags: JsonObject, folder: Path) -> JsonObject:
    """What all servers share."""
    if scale.modelled:
        return stand_in.settings(scale, flags, folder / "weights")
    base = options.model_settings(model, flags)
    if options.is_seeded(model) and base["sglang"].get("skip-tokenizer-init"):
        tokenizer = text.write_seeded_tokenizer(folder / "tokenizer")
        return merged(base, {"sglang": {"skip-tokenizer-init": None, "tokenizer-path": str(tokenizer)}})
    return base


@click.command("serve")
@click.argument("urls", metavar="[URL [SECOND_REPLICA]]", nargs=-1)
@click.option(
    "--preset", type=click.Choice(list(_PRESETS), case_sensitive=False), default="quick", show_default=True
)
@_choices("--only", (*_PARTS, "turns"), "Run only these parts. The turns run only if they are named.")
@_choices("--workload", tuple(GENERATED), "By default all of them, unless there is a trace.")
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="A trace to replay, in any format that `radixkv plan` reads.",
)
@click.option(
    "--model",
    help="With a URL, the name to ask for. Else a hub name, a folder or seeded:KIND.  [default: seeded]",
)
@click.option(
    "--modelled-gpu",
    is_flag=True,
    help="On a CPU, let forward passes, copies and disk reads take the times of an 8B model on an H100.",
)
@_number("--limit-ms", 1, 600_000, "The limit on p95 time to first token.  [default: the preset's]")
@_number("--limit-p99-ms", 1, 1_800_000, "The limit on its p99.  [default: 3 times --limit-ms]")
@_number("--limit-token-ms", 1, 600_000, "The limit on the mean later token.  [default: half of --limit-ms]")
@_number("--clients", 1, 4096, "For throughput.  [default: the most that keep the limits]")
@click.option(
    "--rate",
    type=click.FloatRange(0.01, 100_000),
    help="Arrivals a second.  [default: 70% of what the slowest server takes]",
)
@_number("--requests", _FEWEST_REQUESTS, 100_000, "In each run.  [default: the preset's]")
@_number("--prompt-tokens", 64, 131_072, "A typical prompt.  [default: the preset's]")
@_number("--new-tokens", 1, 4096, "In each answer.", 4)
@_number("--gpu-tokens", 256, _MAX_RUN_TOKENS, "The engine's pool.  [default: 4 prompts]")
@_number("--host-tokens", 256, _MAX_RUN_TOKENS, "Host memory.  [default: twice the engine's pool]")
@_number(
    "--disk-mib", 0, 1 << 30, "The disk, or 0 for none.  [default: 128 KiB for each token of host memory]"
)
@_number("--repeats", 1, 100, "Each draws its own requests.  [default: the preset's]")
@_number("--seed", 0, 1 << 32, "Of the workloads and arrivals.", 0)
@_choices("--server", contenders.NAMES, "Start only these.")
@click.option(
    "--hicache",
    metavar="YAML",
    multiple=True,
    callback=lambda _context, _option, texts: [options.parse_flags(text) for text in texts],
    help="SGLang flags for HiCache alone, in place of a search for its best. Repeat it for several variants.",
)
@click.option(
    "--radixkv",
    metavar="YAML",
    multiple=True,
    callback=lambda _context, _option, texts: [options.parse_flags(text) for text in texts],
    help="Changes to radixkv's kv-cache section, such as '{eviction: lru}'. Repeat it for several variants.",
)
@options.flags_option
@options.scratch_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every run.")
@click.option(
    "--html", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Also write a page."
)
def command(urls: tuple[str, ...], as_json: bool, html: Path | None, **values: Any) -> None:
    """Throughput, latency, hits and answers of a server under realistic workloads.

    With a URL, measures that OpenAI-compatible server; its key goes in RADIXKV_API_KEY. Without one, starts
    no cache, stock SGLang, stock HiCache at its best and radixkv, at equal sizes, and compares them.
    Exits 1 if any request failed.
    """
    if html and not (html.parent.is_dir() and os.access(html.parent, os.W_OK)):
        raise options.Refusal(f"cannot write {html}: its folder is missing or read-only")
    given = _Options(**values)
    agenda = _agenda(given)
    result = _against_url(agenda, urls, given) if urls else _side_by_side(agenda, given)
    if as_json:
        click.echo(json.dumps(result, indent=2, default=str))
    else:
        report.show(result)
    if html:
        try:
            html.write_text(report.html(result), encoding="utf-8", errors="replace")
        except OSError as error:
            raise options.Refusal(f"cannot write {html}: {error.strerror}") from None
    if result["failed"]:
        raise SystemExit(1)
