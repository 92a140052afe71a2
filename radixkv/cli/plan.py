"""`radixkv plan`: how much host memory and disk this traffic pays for."""

import io
import math
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import click
import msgspec
from click.decorators import FC
from pydantic import ValidationError

from radixkv.cli._server import ServerClient
from radixkv.cli._terminal import BadInput, console, echo_json, plain, progress_bar, say, table
from radixkv.cli.simulate import block_tokens_option, compression_option, load_trace, time_unit_option
from radixkv.config import Size
from radixkv.plan import report, report_text, stage
from radixkv.plan.model_config import engine_for, is_same_model
from radixkv.plan.options import Assumptions
from radixkv.plan.sizing import Plan, at_rate, make_plan
from radixkv.shadow import comparison
from radixkv.shadow.points import memory_bytes_per_token
from radixkv.stage.relay import REPLICA_HEADER
from radixkv.traces.engine import EngineProfile
from radixkv.traces.lines import parse_lines
from radixkv.traces.reader import parse_trace
from radixkv.traces.request import Trace

_GPU_SIZE = "48GiB"
_MOST_BYTES = {"host-memory": 1 << 40, "nvme": 16 << 40}
_USUAL = comparison.Replica(0, 0)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@dataclass(frozen=True)
class _Given:
    """The command's options."""

    model: str | None
    dtype: str
    kv_cache_dtype: str
    tp_size: int
    gpu_size: Size | None
    max_host_memory: Size | None
    max_nvme: Size | None
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    compression: str | None
    gpu_memory_speed: Size
    host_memory_speed: Size
    nvme_speed: Size
    drive_writes_per_day: float
    gpu_hour_price: float
    host_memory_price: float
    nvme_price: float
    requests_per_s: float | None
    block_tokens: int | None
    time_unit: str | None
    jobs: int | None

    @property
    def has_engine_flags(self) -> bool:
        return (self.dtype.lower(), self.kv_cache_dtype.lower(), self.tp_size) != ("auto", "auto", 1)


@dataclass(frozen=True)
class _Recording:
    """The traffic to plan for: a trace for each replica that served any."""

    traces: list[Trace]
    engine: EngineProfile | None  # of the replicas that served it
    replicas: int = 1


class _Replica(ServerClient):
    """One replica, reached through its router."""

    def __init__(self, router: ServerClient, name: str) -> None:
        super().__init__(str(router))
        self._name = name

    def headers(self) -> dict[str, str]:
        return super().headers() | {REPLICA_HEADER: self._name}


def _size(text: str) -> Size:
    try:
        return Size.model_validate(text.strip().removesuffix("/s"))
    except ValidationError as invalid:
        raise click.BadParameter(str(invalid.errors()[0]["ctx"]["error"])) from None


def _size_option(name: str, default: str | None, text: str) -> Callable[[FC], FC]:
    def parse(_context: click.Context, _option: click.Parameter, value: str | None) -> Size | None:
        if value is not None and re.fullmatch(r"\s*0+\s*[a-zA-Z/]*\s*", value):
            if not name.startswith("--max-"):
                raise click.BadParameter("must be above zero")
            return Size.model_construct(amount=0, unit="bytes")
        return None if value is None else _size(value)

    return click.option(name, default=default, show_default=True, callback=parse, metavar="SIZE", help=text)


def _number_option(name: str, default: float | None, text: str, *, least: float = 1e-6) -> Callable[[FC], FC]:
    def check(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
        if value is not None and (math.isnan(value) or not least <= value <= 1e9):
            raise click.BadParameter(f"{value:g} is not between {least:g} and 1e9")
        return value

    return click.option(
        name, default=default, show_default=True, type=float, callback=check, metavar="X", help=text
    )


@click.command("plan")
@click.argument("source", metavar="TRACE | URL")
@click.option(
    "--model", help="Hub name, folder or config.json. Needed unless a radixkv server recorded the trace."
)
@click.option("--dtype", default="auto", show_default=True, help="As SGLang's flag; auto is 16 bits.")
@click.option("--kv-cache-dtype", default="auto", show_default=True, help="As SGLang's flag, e.g. fp8_e4m3.")
@click.option(
    "--tp-size", type=click.IntRange(1, 1024), default=1, show_default=True, metavar="N", help="GPUs."
)
@_size_option("--gpu-size", None, f"The GPU's KV pool.  [default: the server's, else {_GPU_SIZE}]")
@_size_option(
    "--max-host-memory",
    None,
    "The most to try; 0 for none.  [default: what the server has room for, else 1TiB]",
)
@_size_option(
    "--max-nvme", None, "The most to try; 0 for none.  [default: what the server has room for, else 16TiB]"
)
@compression_option
@_number_option(
    "--prefill-tokens-per-s",
    None,
    f"A replica's speed.  [default: the server's, else {_USUAL.prefill_tokens_per_s}]",
)
@_number_option(
    "--decode-tokens-per-s",
    None,
    f"One request's speed when it runs alone.  [default: the server's, else {_USUAL.decode_tokens_per_s}]",
)
@_size_option("--gpu-memory-speed", "2800GB/s", "How fast one GPU reads its own memory.")
@_size_option("--host-memory-speed", "20GB/s", "Restore speed from host memory.")
@_size_option("--nvme-speed", "5GB/s", "Restore speed from the drive.")
@_number_option("--drive-writes-per-day", 1.0, "The drive's endurance, as a write budget.")
@_number_option("--gpu-hour-price", 2.5, "Of one GPU.", least=0)
@_number_option("--host-memory-price", 2.0, "Of a GiB for a month.", least=0)
@_number_option("--nvme-price", 0.05, "Of a GiB for a month.", least=0)
@_number_option("--requests-per-s", None, "Replay at this mean rate.  [default: the trace's own]")
@block_tokens_option
@time_unit_option
@click.option(
    "--jobs", type=click.IntRange(1, 64), metavar="N", help="Processes.  [default: the CPUs, up to 8]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", type=_OUTPUT, help="Also write a self-contained page with the curves.")
@click.option("--svg", type=_OUTPUT, help="Also write the hit-rate plot alone.")
def command(source: str, as_json: bool, html: Path | None, svg: Path | None, **options: object) -> None:
    """Simulate each tier at several sizes, print the kv-cache block that saves the most, and compare it
    with stock SGLang and HiCache.

    Give a trace, or the URL of a router or of a server in shadow or prod mode (its API key, if any, goes in
    RADIXKV_API_KEY). Default speeds and prices are round guesses: replace them with your own.
    """
    given = msgspec.convert(options, _Given)
    for path in filter(None, (html, svg)):
        if not os.access(path.parent, os.W_OK):
            raise BadInput(f"cannot write {path}: its folder is missing or read-only")
    try:
        if not os.path.exists(source) and re.match(r"https?://|[\w.-]+:\d+(/|$)", source, re.IGNORECASE):
            server = ServerClient(source)
            source, recording = str(server), _from_server(server, given)
        else:
            trace = load_trace(Path(source), given.block_tokens, given.model, given.time_unit)
            source, recording = Path(source).name, _Recording([trace], trace.engine)
        plan = _plan(recording, given)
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


def _plan(recording: _Recording, given: _Given) -> Plan:
    engine = _engine(recording.engine, given)
    traces = at_rate(recording.traces, given.requests_per_s) if given.requests_per_s else recording.traces
    jobs = given.jobs or min(len(os.sched_getaffinity(0)), 8)
    assumed = _assumptions(engine, recording, given)
    with progress_bar("Simulating") as progress:
        return make_plan(traces, engine, assumed, jobs, progress)


def _engine(recorded: EngineProfile | None, given: _Given) -> EngineProfile:
    """The engine to plan for. If --model names another than the recorded one, only the traffic is kept."""
    if not given.model:
        if recorded is None:
            raise BadInput("this traffic needs --model: a hub name, a folder or a config.json")
        if given.has_engine_flags:
            raise BadInput(
                "--dtype, --kv-cache-dtype and --tp-size need --model; without it they are the server's"
            )
        return recorded
    if recorded and not given.has_engine_flags and is_same_model(given.model, recorded.model):
        return recorded
    named = engine_for(given.model, given.dtype, given.kv_cache_dtype, given.tp_size)
    if (
        recorded
        and (recorded.bytes_per_token, recorded.tp_size) == (named.bytes_per_token, named.tp_size)
        and bool(recorded.parts) == bool(named.parts)
    ):
        return msgspec.structs.replace(recorded, int8_parts=recorded.int8_parts or named.int8_parts)
    return named


def _from_server(server: ServerClient, given: _Given) -> _Recording:
    stats = server.stats()
    if not stats.get("requests"):
        raise BadInput(f"{server} has recorded no requests; it must serve some in shadow or prod mode first")
    replicas, notes = stage.recording_replicas(stats)
    described = [replica.engine for replica in replicas.values()] or [stats.get("engine")]
    try:
        engine = stage.common_engine(msgspec.convert(described, list[EngineProfile]))
    except msgspec.ValidationError as error:
        if not given.model:
            raise BadInput(f"{server} does not describe its engine ({error}); give --model") from None
        engine = None
    busy: list[ServerClient] = [
        _Replica(server, name) for name, replica in replicas.items() if replica.requests
    ]
    first, *others = (_fetch_trace(source, given) for source in busy or [server])
    if engine is not None:
        engine = stage.with_recorded(engine, [trace.engine for trace in (first, *others) if trace.engine])
    return _Recording([replace(first, notes=(*notes, *first.notes)), *others], engine, max(len(replicas), 1))


def _fetch_trace(server: ServerClient, given: _Given) -> Trace:
    name = f"{server}/radixkv/trace"
    text = io.TextIOWrapper(io.BytesIO(server.get("/radixkv/trace")), encoding="utf-8")
    return parse_trace(
        parse_lines(text, name), name, block_tokens=given.block_tokens, time_unit=given.time_unit
    )


def _assumptions(engine: EngineProfile, recording: _Recording, given: _Given) -> Assumptions:
    """Data-parallel groups are planned as one cache, of the size of all their pools."""
    compression = given.compression or (engine.compression if engine.int8_parts else "none")
    if compression == "int8" and not engine.int8_parts:
        raise BadInput(
            "--compression int8 needs KV of 16 bits or more, and a trace or --model that gives its shape"
        )
    layout = engine.layout(engine.block_size, int8=compression == "int8")
    room = recording.engine.room_bytes if recording.engine else {}
    token_bytes, memory_token_bytes = layout.token_bytes, memory_bytes_per_token(layout)
    own_bytes = (engine.gpu_tokens or 0) * memory_token_bytes
    gpu_bytes = given.gpu_size.bytes(memory_token_bytes) if given.gpu_size else own_bytes
    if recording.engine and recording.engine.gpu_tokens:
        as_recorded = bool(engine.gpu_tokens) and abs(gpu_bytes - own_bytes) <= own_bytes / 100
    else:
        as_recorded = bool(gpu_bytes)
    measured = comparison.Replica.of(engine)
    return Assumptions(
        model=engine.model,
        bytes_per_token=token_bytes,
        bytes_per_resume_point=layout.point_bytes,
        memory_bytes_per_token=memory_token_bytes,
        replicas=recording.replicas,
        gpus=engine.tp_size,
        gpu_bytes=gpu_bytes or _size(_GPU_SIZE).amount,
        gpu_size_known=bool(gpu_bytes) and engine.groups == 1,
        gpu_size_as_recorded=as_recorded,
        max_host_memory_bytes=_most(
            "host-memory", given.max_host_memory, memory_bytes_per_token(layout, "host-memory"), room
        ),
        max_nvme_bytes=_most("nvme", given.max_nvme, layout.stored.token_bytes, room),
        prefill_tokens_per_s=given.prefill_tokens_per_s or measured.prefill_tokens_per_s,
        host_memory_bytes_per_s=given.host_memory_speed.bytes(token_bytes),
        nvme_bytes_per_s=given.nvme_speed.bytes(token_bytes),
        drive_writes_per_day=given.drive_writes_per_day,
        gpu_hour_price=given.gpu_hour_price,
        host_memory_gib_month_price=given.host_memory_price,
        nvme_gib_month_price=given.nvme_price,
        compression=compression,
        groups=engine.groups,
        attention_s=0.0 if given.prefill_tokens_per_s else measured.attention_s,
        decode_tokens_per_s=given.decode_tokens_per_s or measured.decode_tokens_per_s,
        gpu_memory_bytes_per_s=given.gpu_memory_speed.bytes(token_bytes),
        room_is_the_servers=given.max_host_memory is None and "host-memory" in room,
        server_flags=engine.flags,
    )


def _most(tier: str, given: Size | None, token_bytes: int, room: dict[str, int]) -> int:
    """The largest size to try. The server's room is rounded down to four binary digits, to print well."""
    if given is not None:
        return given.bytes(token_bytes)
    size = min(room.get(tier, _MOST_BYTES[tier]), _MOST_BYTES[tier])
    dropped = max(size.bit_length() - 4, 0)
    return size >> dropped << dropped


def _print(plan: Plan) -> None:
    screen = console()
    verdict = plan.comparison
    screen.print(plain(f"Simulated plan for {plan.assumptions.model}", "bold"))
    say(*report_text.summary(plan), "")
    screen.print(table(("Assumption", "Value", "Set by"), report_text.assumptions(plan), text_columns=3), "")
    rows = [[cells[0] + " *" * best, *cells[1:]] for cells, best in report_text.rows(plan)]
    screen.print(table((column.replace(" ", "\n") for column in report_text.COLUMNS), rows))
    say("", "* Recommended.", *report_text.recommendation(plan), "")
    for caution in report_text.cautions(plan):
        say(f"Note: {caution}", "")
    screen.print(table(comparison.COLUMNS, comparison.rows(verdict.estimates)), "")
    click.echo(report_text.config_block(plan))
    say(f"# {verdict.verdict}")  # as a comment, so that all from the section on can be pasted
