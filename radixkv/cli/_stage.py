"""Asks a stage, through its router or straight from its replicas."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from radixkv.cli._server import ServerClient
from radixkv.cli._terminal import BadInput
from radixkv.config.json_types import JsonObject
from radixkv.stage import totals


class Replies(NamedTuple):
    answers: dict[str, JsonObject]  # by replica
    missing: dict[str, str]  # the cause, for each replica that failed or is down

    def complete(self) -> dict[str, JsonObject]:
        """Every replica's answer. Raises BadInput, naming those that gave none."""
        if self.missing:
            raise BadInput("; ".join(f"{name}: {cause}" for name, cause in self.missing.items()))
        return self.answers


def ask_all(
    server: ServerClient, method: str, route: str, body: object = None, timeout_s: float | None = 30
) -> Replies:
    """Asks each replica behind a router, or a lone server. Raises BadInput if none gives an answer."""
    status, reply = server.call(method, route, body, timeout_s)
    if "replicas" not in reply or "failed" not in reply:
        name = str(server).partition("://")[2]
        reply = {"replicas": {name: reply}, "failed": [name] if status >= 300 else []}
    answers, failed = reply["replicas"], reply["failed"]
    missing = {name: cause_in(answers.pop(name)) for name in failed}
    replies = Replies(answers, missing)
    if not answers:
        replies.complete()
    return replies


def cause_in(refusal: object) -> str:
    """The message in an error reply of ours, of SGLang's or of FastAPI's."""
    for key in ("error", "detail", "message"):
        if isinstance(refusal, dict):
            refusal = refusal.get(key, refusal)
    return str(refusal)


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
