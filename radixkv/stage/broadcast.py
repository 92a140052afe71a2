"""Requests that concern every replica. Each replica checks the client's key itself."""

import asyncio
from collections.abc import Callable

import orjson
from aiohttp import web

from radixkv.config.json_types import JsonObject
from radixkv.stage.copying import needed
from radixkv.stage.hosts import Host
from radixkv.stage.relay import Call, Unanswered, own_reply, refusal
from radixkv.tenancy import named, report

_COMMANDS = (
    "/abort_request",
    "/continue_generation",
    "/flush_cache",
    "/load_lora_adapter",
    "/pause_generation",
    "/unload_lora_adapter",
    "/update_weight_version",
    "/update_weights_from_disk",
)
# Routes whose clients want one answer, and how to make it from every replica's.
_MERGED: dict[str, Callable[[dict[str, JsonObject]], JsonObject]] = {"/v1/usage": report.merge}
_PINS = "/radixkv/pins/"
_PAGE_SIZE = 100


def is_for_all(request: web.Request) -> bool:
    path = request.path.rstrip("/")
    lists_caches = request.method == "GET" and path in named.ROUTES
    return lists_caches or path in _COMMANDS or path in _MERGED or path.startswith("/radixkv/")


async def broadcast(call: Call, hosts: list[Host]) -> web.Response:
    """Sends a request to every replica, and fails unless all succeed, even those that are down.

    Pins and named caches are the exception: a replica that is down gets a copy when it is back.
    """
    request, path = call.request, call.request.path.rstrip("/")
    kind = "named" if path in named.ROUTES else "pin" if path.startswith(_PINS) else None
    asked = needed(hosts, kind) if kind else hosts
    later = [host.name for host in hosts if host not in asked]

    async def ask(host: Host) -> web.Response:
        try:
            if host.state != "down":
                return await call.fetch(host, {"accept-encoding": "identity"})
        except Unanswered:
            pass
        return refusal(request, 502, "a replica did not answer; repeat the request when it is back")

    replies = await asyncio.gather(*map(ask, asked))
    worst = max(replies, key=lambda reply: reply.status)
    refusals = [reply for reply in replies if reply.status in (401, 403)]
    if refusals and not any(reply.status < 400 for reply in replies):
        return refusals[0]
    if kind == "named":
        return worst if worst.status != 200 else _page(request, replies)
    answers = {host.name: _content(reply) for host, reply in zip(asked, replies, strict=True)}
    failed = [host.name for host, reply in zip(asked, replies, strict=True) if reply.status >= 300]
    if merge := _MERGED.get(path):
        if worst.status >= 500:
            return refusal(request, 502, f"{', '.join(failed)} did not answer; ask again later")
        parts = {name: answer for name, answer in answers.items() if isinstance(answer, dict)}
        return worst if failed else own_reply(request, merge(parts))
    if kind == "pin" and {reply.status for reply in replies} == {200, 404}:
        failed = []  # it is deleted, and some had no copy
    content = {"replicas": answers, "failed": failed} | ({"later": later} if later else {})
    return own_reply(request, content, worst.status if failed else 200)


def _content(reply: web.Response) -> object:
    try:
        return orjson.loads(reply.text or "")
    except orjson.JSONDecodeError:
        return reply.text


def _page(request: web.Request, replies: list[web.Response]) -> web.Response:
    """Merges the replicas' pages of caches. Each lists its own by name, from the one in the page token."""
    pages = [page for page in map(_content, replies) if isinstance(page, dict)]
    by_name = {cache["name"]: cache for page in pages for cache in page.get("cachedContents", [])}
    caches = [by_name[name] for name in sorted(by_name)]
    size = request.query.get("pageSize", "")
    # A replica that has more sent a full page, which shows the size that it allows.
    full = [len(page["cachedContents"]) for page in pages if page.get("nextPageToken")]
    kept = caches[: min(full, default=(int(size) if size.isdecimal() else 0) or _PAGE_SIZE)]
    more = {"nextPageToken": kept[-1]["name"]} if kept and (full or len(kept) < len(caches)) else {}
    return own_reply(request, {"cachedContents": kept, **more})
