"""A stage's stats, from its router or straight from its replicas."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from radixkv.cli._server import ServerClient
from radixkv.cli._terminal import BadInput
from radixkv.config.json_types import JsonObject
from radixkv.stage import totals


@contextmanager
def expecting_our_format() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadInput("the server's stats are not in this version's format; --json prints them") from None


def hosts_at(servers: Sequence[ServerClient]) -> list[JsonObject]:
    """Lists the hosts at these addresses. One that does not answer is down; it fails if none answers."""
    hosts: dict[str, JsonObject] = {}
    problems = []
    for server in servers:
        own: JsonObject = {"name": str(server).partition("://")[2], "url": str(server)}
        try:
            stats = server.stats()
        except BadInput as error:
            problems.append(error)
            hosts.setdefault(str(server), own | {"state": "down", "problem": error.message, "stats": None})
            continue
        with expecting_our_format():
            engine = stats.get("engine", {})
            own |= {
                "state": "up",
                "release": engine.get("release"),
                "role": engine.get("role"),
                "stats": stats,
            }
            hosts |= {host["url"]: host for host in stats.get("hosts", [own])}
    if len(problems) == len(servers):
        raise problems[0]
    return list(hosts.values())


def stats_at(servers: Sequence[ServerClient]) -> JsonObject:
    if len(servers) == 1:
        return servers[0].stats()
    with expecting_our_format():
        return totals.stage(hosts_at(servers))
