"""`radixkv replicas`: changes a stage while it serves."""

import time

import click

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import cause_in
from radixkv.cli._terminal import BadInput, say
from radixkv.config.json_types import JsonObject
from radixkv.stage import control
from radixkv.stage.relay import REPLICA_HEADER

_POLL_S = 0.5

_routers = click.option(
    "--router",
    "routers",
    metavar="URL",
    multiple=True,
    default=["127.0.0.1:30000"],
    show_default=True,
    callback=lambda _context, _option, urls: list(map(ServerClient, urls)),
    help="Repeat it for each router of the stage.",
)


@click.group("replicas")
def command() -> None:
    """Add, remove, drain and restart a stage's replicas, or set the canary's share.

    If the router wants a key, put the admin key in RADIXKV_API_KEY.
    """


@command.command()
@click.argument("replica", metavar="[NAME=]URL")
@_routers
def add(replica: str, routers: list[ServerClient]) -> None:
    """Route to a running replica too."""
    for router in routers:
        say(f"{router} has {_change(router, add=replica)['added']}.")


@command.command()
@click.argument("name")
@_routers
def remove(name: str, routers: list[ServerClient]) -> None:
    """Stop routing to a replica, and wait for its requests to end."""
    for router in routers:
        say(f"{_change(router, remove=name)['removed']} has left {router}.")


@command.command()
@click.argument("share", metavar="RELEASE=N%|off")
@_routers
def canary(share: str, routers: list[ServerClient]) -> None:
    """Give a release its share of the conversations."""
    for router in routers:
        reply = _change(router, canary=share)
        if chosen := reply["canary"]:
            where = f"on {', '.join(reply['ready'])}" if reply["ready"] else "but no ready replica runs it"
            say(f"{router} gives {100 * chosen['share']:g}% to {chosen['release']}, {where}.")
        else:
            say(f"{router} has no canary.")


@command.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_routers
def restart(names: tuple[str, ...], routers: list[ServerClient]) -> None:
    """Restart the replicas of `radixkv stage` in turn, with the file as it is now. The default is all."""
    for router in routers:
        say(f"Restarted {', '.join(_change(router, restart=names)['restarted'])}.")


@command.command()
@click.argument("name")
@_routers
def drain(name: str, routers: list[ServerClient]) -> None:
    """Keep new requests from a replica, on every router, and wait for its requests to end."""
    _set_draining(routers[0], name, True)
    while True:
        time.sleep(_POLL_S)  # first, since the routers must hear of it
        if not _set_draining(routers[0], name, True)["requests"]:
            break
    say(f"{name} is drained.")


@command.command()
@click.argument("name")
@_routers
def resume(name: str, routers: list[ServerClient]) -> None:
    """Let a drained replica take requests again."""
    _set_draining(routers[0], name, False)
    say(f"{name} takes requests again.")


def _change(router: ServerClient, **change: object) -> JsonObject:
    status, reply = router.call("PATCH", control.ROUTE, change, timeout_s=None)
    if status == 404 or "failed" in reply:
        raise BadInput(f"{router} is not a router, or is too old to be changed while it runs")
    return _accepted(status, reply)


def _set_draining(router: ServerClient, name: str, draining: bool) -> JsonObject:
    if not (name.isascii() and name.isprintable() and name.strip()):
        raise BadInput("that is not a replica's name; `radixkv hosts` lists them")
    headers = {REPLICA_HEADER: name.strip()}
    return _accepted(*router.call("POST", "/radixkv/drain", {"draining": draining}, headers=headers))


def _accepted(status: int, reply: JsonObject) -> JsonObject:
    if status != 200:
        raise BadInput(cause_in(reply))
    return reply
