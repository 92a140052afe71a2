"""`radixkv route`: one address for several replicas."""

import asyncio
import ipaddress
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import click
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from radixkv.cli._terminal import BadInput
from radixkv.config import ConfigError, Size, load
from radixkv.config.flags import server_flags
from radixkv.core.layout import KvLayout
from radixkv.launch.model import layout
from radixkv.stage import hosts as stage_hosts
from radixkv.stage.hosts import Host
from radixkv.stage.members import MOST_HOSTS
from radixkv.stage.proxy import Canary
from radixkv.stage.router import Router
from radixkv.stage.shadowing import Shadowing
from radixkv.traces.lines import TraceError
from radixkv.traces.request_tokens import ModelTokenizer

ADMIN_KEY_VARIABLE = "RADIXKV_ADMIN_KEY"
_DRAIN_S = 60.0


def parse_host(text: str, *, foreign: bool = False) -> Host:
    try:
        return stage_hosts.parse_host(text, foreign=foreign)
    except ValueError as error:
        raise BadInput(error) from None


def _canary(_context: object, _option: object, text: str | None) -> Canary | None:
    try:
        return None if text is None else Canary.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _body_bytes(_context: object, _option: object, text: str) -> int:
    try:
        size = Size.model_validate(text)
    except ValueError:
        size = None
    if size is None or size.unit != "bytes":
        raise click.BadParameter("expected a size in bytes, such as 32MiB")
    return size.amount


def listening(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--port", type=click.IntRange(1, 65535), default=30000, show_default=True)(command)
    return click.option("--host", "address", default="127.0.0.1", show_default=True)(command)


@click.command("route")
@click.argument("replicas", metavar="[[NAME=]URL]...", nargs=-1)
@listening
@click.option("--dns", metavar="NAME:PORT", multiple=True, help="Each address of this name is a replica.")
@click.option("--server", "servers", metavar="NAME=URL", multiple=True, help="A server that is not radixkv.")
@click.option(
    "--shadow",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Log what each --server would reuse, if it ran radixkv with these settings.",
)
@click.option("--canary", metavar="RELEASE=N%", callback=_canary, help="Its share of the conversations.")
@click.option("--max-body-size", metavar="SIZE", default="32MiB", show_default=True, callback=_body_bytes)
def command(
    replicas: tuple[str, ...],
    address: str,
    port: int,
    dns: tuple[str, ...],
    servers: tuple[str, ...],
    shadow: Path | None,
    canary: Canary | None,
    max_body_size: int,
) -> None:
    """Send each request to the replica that will answer it soonest.

    If the replicas have an admin key, put it in RADIXKV_ADMIN_KEY. It also guards the router's own routes.
    """
    hosts = [*map(parse_host, replicas), *(parse_host(server, foreign=True) for server in servers)]
    if not 1 <= len(hosts) + len(dns) <= MOST_HOSTS:
        raise BadInput(f"name from 1 to {MOST_HOSTS} replicas, as in: radixkv route 127.0.0.1:30001")
    if len({host.name for host in hosts}) < len(hosts) or len({host.url for host in hosts}) < len(hosts):
        raise BadInput("a name or an address is given twice")
    if shadow and not servers:
        raise BadInput("--shadow is for servers named with --server; a replica has `mode: shadow`")
    key = os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
    router = Router(hosts, key, canary, most_body_bytes=max_body_size, services=list(map(parse_host, dns)))
    check(router, address, port, f"put the replicas' admin key in {ADMIN_KEY_VARIABLE}")
    if shadow:
        _add_shadowing(router, shadow)
    serve(router, address, port)


def check(router: Router, address: str, port: int, remedy: str) -> None:
    if not (router.admin_key.isascii() and router.admin_key.isprintable()):
        raise BadInput("the admin key holds characters that an HTTP header cannot")
    if not router.admin_key and not _is_loopback(address):
        raise BadInput(f"to listen on {address}, {remedy}")
    for host in router.hosts + router.services:
        name = host.url.host or ""
        if host.url.port == port and (name == address or (_is_loopback(name) and _is_loopback(address))):
            raise BadInput(f"{host.name} is the router's own address; choose another --port")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def _add_shadowing(router: Router, file: Path) -> None:
    try:
        settings = load(file)
        known = layout(settings, server_flags(settings, None)) or KvLayout.plain(
            settings.kv_cache.block_size, 0
        )
        router.tokenizer = ModelTokenizer(settings.model)
    except (ConfigError, TraceError) as error:
        raise BadInput(error) from None
    cache = settings.kv_cache
    capacities: dict[str, int] = {}
    for tier, section in (("gpu", cache.gpu), ("host-memory", cache.host_memory), ("nvme", cache.nvme)):
        size, token_bytes = section.size, known.on(tier).token_bytes
        # A GPU pool of unknown size is left out, which can only understate the hits.
        if tier not in cache.tiers or (tier == "gpu" and size is None and "host-memory" in cache.tiers):
            continue
        if size is None or (size.unit == "bytes" and not token_bytes):
            raise BadInput(
                f"{file}: kv-cache.{tier}.size: give it, in tokens; the router has no engine to ask"
            )
        capacities[tier] = size.tokens(token_bytes or 1)
    try:
        for path in filter(None, (cache.log, cache.trace)):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder {error.filename}: {error.strerror}") from None
    names = [host.name for host in router.hosts if host.foreign]
    router.shadowing = Shadowing(names, settings.model, cache, capacities, known)


def serve(
    router: Router, address: str, port: int, beside: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Runs the router until a signal comes, or `beside` returns. Requests in flight may then finish."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        runner = router.runner(_DRAIN_S)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, address, port, backlog=2048).start()
            except (OSError, UnicodeError) as error:
                raise BadInput(f"cannot listen on {address}:{port}: {error}") from None
            click.echo(f"radixkv: routing on http://{address}:{port}", err=True)
            waits = [asyncio.ensure_future(wait()) for wait in (stop.wait, beside) if wait]
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await runner.cleanup()

    logging.basicConfig(format="radixkv: %(message)s")
    logging.getLogger("radixkv").setLevel(logging.INFO)
    logging.getLogger("aiohttp.server").addFilter(_without_the_request)
    uvloop.run(run())


def _without_the_request(record: logging.LogRecord) -> bool:
    """Drops aiohttp's log line for a malformed request, since it quotes bytes that may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
