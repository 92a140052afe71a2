"""`radixkv plan`: how much host memory and disk this traffic pays for."""

import io
import math
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import click
import msgspec
from pydantic import ValidationError

from radixkv.cli._server import Server
from radixkv.cli._terminal import BadInput, console, echo_json, plain, progress_bar, say, table
from radixkv.cli.simulate import block_tokens_option, load_trace
from radixkv.config import Size
from radixkv.core.model_shape import layout_of
from radixkv.plan import report, report_text
from radixkv.plan.model_config import read_model_config
from radixkv.plan.options import Assumptions
from radixkv.plan.sizing import Plan, at_rate, make_plan
from radixkv.traces.lines import parse_lines
from radixkv.traces.reader import Trace, parse_trace

_GPU_SIZE = "48GiB"
_PREFILL_TOKENS_PER_S = 15_000
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


class _Engine(msgspec.Struct):
    """What is known of a replica: all of it from a running server, the first three from a model's config."""

    model: str
    bytes_per_token: Annotated[int, msgspec.Meta(gt=0)]
    tp_size: int = 1
    gpu_tokens: int | None = None
    prefill_tokens_per_s: float | None = None


def _size(text: str) -> Size:
    try:
        return Size.model_validate(text.strip().removesuffix("/s"))
    except ValidationError as invalid:
        raise click.BadParameter(str(invalid.errors()[0]["ctx"]["error"])) from None


def _size_option(name: str, default: str | None, text: str) -> Callable[..., Any]:
    def parse(_context: click.Context, _option: click.Parameter, value: str | None) -> Size | None:
        if value is not None and re.fullmatch(r"\s*0+\s*[a-zA-Z/]*\s*", value):
            if not name.startswith("--max-"):
                raise click.BadParameter("must be above zero")
            return None
        return None if value is None else _size(value)

    return click.option(name, default=default, show_default=True, callback=parse, metavar="SIZE", help=text)


def _number_option(name: str, default: float | None, text: str, *, least: float = 1e-6) -> Callable[..., Any]:
    def check(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
        if value is not None and (math.isnan(value) or not least <= value <= 1e9):
            raise click.BadParameter(f"{value:g} is not between {least:g} and 1e9")
        return value

    return click.option(
        name, default=default, show_default=True, type=float, callback=check, metavar="X", help=text
    )


@click.command("plan")
@click.argument("source", metavar="TRACE | URL")
@click.option("--model", help="Hub name, folder or config.json. Needed with a trace.")
@click.option("--dtype", default="auto", show_default=True, help="As SGLang's flag; auto is 16 bits.")
@click.option("--kv-cache-dtype", default="auto", show_default=True, help="As SGLang's flag, e.g. fp8_e4m3.")
@click.option(
    "--tp-size", type=click.IntRange(1, 1024), default=1, show_default=True, metavar="N", help="GPUs."
)
@_size_option("--gpu-size", None, f"The GPU's KV pool.  [default: the server's, else {_GPU_SIZE}]")
@_size_option("--max-host-memory", "1TiB", "The most host memory to try; 0 for none.")
@_size_option("--max-nvme", "16TiB", "The most disk to try; 0 for none.")
@_number_option(
    "--prefill-tokens-per-s",
    None,
    f"A replica's speed.  [default: the server's, else {_PREFILL_TOKENS_PER_S}]",
)
@_size_option("--host-memory-speed", "20GB/s", "Restore speed from host memory.")
@_size_option("--nvme-speed", "5GB/s", "Restore speed from the drive.")
@_number_option("--drive-writes-per-day", 1.0, "The drive's endurance, as a write budget.")
@_number_option("--gpu-hour-price", 2.5, "Of one GPU.", least=0)
@_number_option("--host-memory-price", 2.0, "Of a GiB for a month.", least=0)
@_number_option("--nvme-price", 0.05, "Of a GiB for a month.", least=0)
@_number_option("--requests-per-s", None, "Replay at this mean rate.  [default: the trace's own]")
@block_tokens_option
@click.option(
    "--jobs", type=click.IntRange(1, 64), metavar="N", help="Processes.  [default: the CPUs, up to 8]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", type=_OUTPUT, help="Also write a self-contained page with the curves.")
@click.option("--svg", type=_OUTPUT, help="Also write the hit-rate plot alone.")
def command(source: str, as_json: bool, html: Path | None, svg: Path | None, **given: Any) -> None:
    """Simulate each tier at several sizes, and print the kv-cache block that saves the most.

    Give a trace and --model, or the URL of a server in shadow or prod mode (its API key, if any, goes in
    RADIXKV_API_KEY). Default speeds and prices are round guesses: replace them with your own.
    """
    for path in filter(None, (html, svg)):
        if not os.access(path.parent, os.W_OK):
            raise BadInput(f"cannot write {path}: its folder is missing or read-only")
    try:
        if not os.path.exists(source) and re.match(r"https?://|[\w.-]+:\d+(/|$)", source, re.IGNORECASE):
            server = Server(source)
            source, (trace, engine) = str(server), _from_server(server, given)
        else:
            engine = _from_model(given)
            trace = load_trace(Path(source), given["block_tokens"], given["model"])
            source = Path(source).name
        if given["requests_per_s"]:
            trace = at_rate(trace, given["requests_per_s"])
        jobs = given["jobs"] or min(len(os.sched_getaffinity(0)), 8)
        with progress_bar("Simulating") as progress:
            plan = make_plan(trace, _assumptions(engine, given), jobs, progress)
        if html:
            html.write_text(report.html(plan, source), encoding="utf-8")
        if svg:
            svg.write_text(report.svg(plan), encoding="utf-8")
    except (ValueError, OSError) as error:
        raise BadInput(error) from None
    if as_json:
        extras = {"cautions": report_text.cautions(plan), "config": report_text.config_block(plan)}
        echo_json({"simulated": True} | asdict(plan) | extras)
    else:
        _print(plan)


def _from_model(given: dict[str, Any]) -> _Engine:
    if not given["model"]:
        raise BadInput("a trace needs --model: a hub name, a folder or a config.json")
    config = read_model_config(given["model"])
    layout = layout_of(config, dtype=given["dtype"], kv_dtype=given["kv_cache_dtype"], ranks=given["tp_size"])
    return _Engine(given["model"], layout.token_bytes, given["tp_size"])


def _from_server(server: Server, given: dict[str, Any]) -> tuple[Trace, _Engine]:
    """With --model, the server gives only its traffic: the plan is then for that other model."""
    if not given["model"] and (given["dtype"], given["kv_cache_dtype"], given["tp_size"]) != (
        "auto",
        "auto",
        1,
    ):
        raise BadInput(
            "--dtype, --kv-cache-dtype and --tp-size need --model; without it they are the server's"
        )
    stats = server.stats()
    if not stats.get("requests"):
        raise BadInput(f"{server} has recorded no requests; it must serve some in shadow or prod mode first")
    try:
        engine = _from_model(given) if given["model"] else msgspec.convert(stats.get("engine"), _Engine)
    except msgspec.ValidationError as error:
        raise BadInput(f"{server} does not describe its engine ({error}); give --model") from None
    name = f"{server}/radixkv/trace"
    text = io.TextIOWrapper(io.BytesIO(server.get("/radixkv/trace")), encoding="utf-8")
    return parse_trace(parse_lines(text, name), name, block_tokens=given["block_tokens"]), engine


def _assumptions(engine: _Engine, given: dict[str, Any]) -> Assumptions:
    token_bytes = engine.bytes_per_token
    gpu = given["gpu_size"] or (Size(amount=engine.gpu_tokens, unit="tokens") if engine.gpu_tokens else None)
    limits = given["max_host_memory"], given["max_nvme"]
    most_host, most_nvme = (size.bytes(token_bytes) if size else 0 for size in limits)
    return Assumptions(
        model=engine.model,
        bytes_per_token=token_bytes,
        gpus=engine.tp_size,
        gpu_bytes=(gpu or _size(_GPU_SIZE)).bytes(token_bytes),
        gpu_size_known=gpu is not None,
        max_host_memory_bytes=most_host,
        max_nvme_bytes=most_nvme,
        prefill_tokens_per_s=given["prefill_tokens_per_s"]
        or engine.prefill_tokens_per_s
        or _PREFILL_TOKENS_PER_S,
        host_memory_bytes_per_s=given["host_memory_speed"].bytes(token_bytes),
        nvme_bytes_per_s=given["nvme_speed"].bytes(token_bytes),
        drive_writes_per_day=given["drive_writes_per_day"],
        gpu_hour_price=given["gpu_hour_price"],
        host_memory_gib_month_price=given["host_memory_price"],
        nvme_gib_month_price=given["nvme_price"],
    )


def _print(plan: Plan) -> None:
    screen = console()
    screen.print(plain(f"Simulated plan for {plan.assumptions.model}", "bold"))
    say(*report_text.summary(plan), "")
    screen.print(table(("Assumption", "Value", "Set by"), report_text.assumptions(plan), text_columns=3), "")
    rows = [[cells[0] + " *" * best, *cells[1:]] for cells, best in report_text.rows(plan)]
    screen.print(table((column.replace(" ", "\n") for column in report_text.COLUMNS), rows))
    say("", "* Recommended.", *report_text.recommendation(plan), "")
    for caution in report_text.cautions(plan):
        say(f"Note: {caution}", "")
    click.echo(report_text.config_block(plan), nl=False)
