"""The command line of `radixkv bench serve`."""

import json
import math
import os
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.decorators import FC

from radixkv.bench.serve import contenders, report, text
from radixkv.bench.serve.agenda import Agenda
from radixkv.bench.serve.workloads import GENERATED, Scale, Workload, replayed
from radixkv.config.flags import canonical, without_secrets
from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu
from radixkv.harness import options
from radixkv.harness.server import merged
from radixkv.traces.reader import TraceError, read_trace

_PARTS = ("throughput", "arrivals", "states", "rerouting")
_FEWEST_REQUESTS = 8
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
    limit_ms: int | None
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
    radixkv: JsonObject
    flags: JsonObject
    scratch: Path | None


_PRESETS = {"quick": _Preset(40, 512, 2, 4, 1000), "full": _Preset(320, 1024, 3, 8, 2000)}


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
    if host_tokens <= gpu_tokens:
        raise options.Refusal(
            "--host-tokens must exceed --gpu-tokens, since host memory repeats the GPU pool"
        )
    if requests * prompt_tokens > _MAX_RUN_TOKENS:
        raise options.Refusal(f"--requests times --prompt-tokens is over the limit of {_MAX_RUN_TOKENS:,}")
    if host_tokens > _MAX_HOST_PROMPTS * prompt_tokens:
        raise options.Refusal(
            f"--host-tokens is over the limit of {_MAX_HOST_PROMPTS:,} times --prompt-tokens"
        )
    return Scale(requests, prompt_tokens, given.new_tokens, gpu_tokens, host_tokens, _groups(given.flags))


def _workloads(given: _Options, scale: Scale, repeats: int) -> dict[str, Workload]:
    chosen = {name: GENERATED[name] for name in given.workload}
    for path in dict.fromkeys(given.trace):
        try:
            workload = replayed(
                read_trace(path, model=None if options.is_seeded(given.model or "") else given.model)
            )
        except TraceError as error:
            raise options.Refusal(str(error)) from None
        if any(len(workload(scale, given.seed + repeat)) < _FEWEST_REQUESTS for repeat in range(repeats)):
            raise options.Refusal(
                f"{path} gives fewer than {_FEWEST_REQUESTS} requests of two blocks or more"
            )
        chosen[str(path) if path.name in chosen else path.name] = workload
    return chosen or dict(GENERATED)


def _agenda(given: _Options) -> Agenda:
    preset, parts = _PRESETS[given.preset], given.only or _PARTS
    if given.rate is not None and math.isnan(given.rate):
        raise options.Refusal("--rate must be a number")
    scale, repeats = _scale(preset, given), given.repeats or preset.repeats
    workloads = _workloads(given, scale, repeats)
    quick = given.preset == "quick"
    arriving = dict([*workloads.items()][-1:]) if quick else workloads
    return Agenda(
        scale,
        limit_ms=given.limit_ms or preset.limit_ms,
        seed=given.seed,
        repeats=repeats,
        clients=given.clients,
        rate_per_s=given.rate,
        throughput=workloads if "throughput" in parts else {},
        arrivals=arriving if "arrivals" in parts else {},
        brief_arrivals=quick,
        questions=preset.questions if "states" in parts or "rerouting" in parts else 0,
        reroute="rerouting" in parts,
    )


def _against_url(agenda: Agenda, urls: tuple[str, ...], given: _Options) -> JsonObject:
    for name in ("server", "hicache", "radixkv", "disk_mib", "scratch"):
        if getattr(given, name):
            raise options.Refusal(f"--{name.replace('_', '-')} is for servers started here, not for a URL")
    if len(urls) > 2:
        raise options.Refusal("give one URL, or two for replicas of one model")
    server = contenders.UrlContender(urls, given.model)
    notes = [
        f"The workloads assume pools of {agenda.scale.gpu_tokens:,} and {agenda.scale.host_tokens:,} tokens; "
        "give the server's own with --gpu-tokens and --host-tokens, or nothing may be evicted."
    ]
    if agenda.reroute and len(urls) == 1:
        notes.append("No rerouted state: that needs a second replica's URL.")
    return agenda.run([server], {"model": server.endpoint.model}, notes)


def _side_by_side(agenda: Agenda, given: _Options) -> JsonObject:
    model, disk_mib = given.model or "seeded", given.disk_mib or agenda.scale.host_tokens // 8
    names = [name for name in contenders.NAMES if name in (given.server or contenders.NAMES)]
    for name in ("hicache", "radixkv"):
        if getattr(given, name) and name not in names:
            raise options.Refusal(f"--{name} changes a server that --server leaves out")
    settings = contenders.settings_of(names, agenda.scale, disk_mib, given.hicache, given.radixkv)
    backends = {name: own["sglang"].get("hicache-storage-backend") for name, own in settings.items()}
    scale = agenda.scale
    in_groups = f", in each of its {scale.groups} data-parallel groups" if scale.groups > 1 else ""
    notes = [
        f"Sizes: {scale.gpu_tokens:,} tokens in the GPU pool, {scale.host_tokens:,} in host memory "
        f"and {disk_mib:,} MiB on disk, for each server that has the tier{in_groups}.",
        *(
            f"The store of {name} is not capped: {backend} takes no size."
            for name, backend in backends.items()
            if backend and backend not in contenders.CAPPED_BACKENDS
        ),
    ]
    setup = {
        "model": model,
        "sglang": version("sglang"),
        "disk_mib": disk_mib,
        "flags": without_secrets(given.flags),
        # A remote tier's URL may hold a password.
        "radixkv_changes": without_secrets({k: v for k, v in given.radixkv.items() if k != "remote"}),
        "servers": {name: without_secrets(own["sglang"]) for name, own in settings.items()},
    }
    with options.scratch_folder(given.scratch, "serve") as folder:
        click.echo(f"Starting {', '.join(settings)}...", err=True)
        base = options.model_settings(model, given.flags)
        if options.is_seeded(model) and base["sglang"].get("skip-tokenizer-init"):
            tokenizer = text.write_seeded_tokenizer(folder / "tokenizer")
            base = merged(base, {"sglang": {"skip-tokenizer-init": None, "tokenizer-path": str(tokenizer)}})
        with contenders.start(settings, base, folder, at_once=not has_gpu()) as started:
            return agenda.run(started, setup, notes)


@click.command("serve")
@click.argument("urls", metavar="[URL [SECOND_REPLICA]]", nargs=-1)
@click.option(
    "--preset", type=click.Choice(list(_PRESETS), case_sensitive=False), default="quick", show_default=True
)
@_choices("--only", _PARTS, "Run only these parts.")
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
@_number("--limit-ms", 1, 600_000, "The limit on p95 time to first token.  [default: the preset's]")
@_number("--clients", 1, 4096, "For throughput.  [default: the most that keep the limit]")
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
@_number("--disk-mib", 16, 1 << 30, "The disk.  [default: 128 KiB for each token of host memory]")
@_number("--repeats", 1, 100, "Each draws its own requests.  [default: the preset's]")
@_number("--seed", 0, 1 << 32, "Of the workloads and arrivals.", 0)
@_choices("--server", contenders.NAMES, "Start only these.")
@click.option(
    "--hicache",
    metavar="YAML",
    multiple=True,
    callback=lambda _context, _option, texts: [options.parse_flags(text) for text in texts],
    help="SGLang flags for HiCache alone. Repeat it to start several variants.",
)
@click.option(
    "--radixkv",
    metavar="YAML",
    default="",
    callback=lambda _context, _option, text: options.parse_flags(text),
    help="Changes to radixkv's kv-cache section, such as '{eviction: lru}'.",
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
    no cache, stock SGLang, stock HiCache and radixkv at equal sizes, and compares them.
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
