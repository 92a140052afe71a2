"""Requests that concern every replica. Each replica checks the client's key itself."""

import asyncio

import orjson
from aiohttp import web

from radixkv.stage.hosts import Host
from radixkv.stage.relay import Call, Unanswered, refusal
from radixkv.tenancy import named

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
_PAGE_SIZE = 100


def is_for_all(request: web.Request) -> bool:
    path = request.path.rstrip("/")
    lists_caches = request.method == "GET" and path in named.ROUTES
    return lists_caches or path in _COMMANDS or path.startswith("/radixkv/")


async def broadcast(call: Call, hosts: list[Host]) -> web.Response:
    """Sends a request to every replica, and fails unless all succeed, even those that are down."""

    async def ask(host: Host) -> web.Response:
        try:
            if host.state != "down":
                return await call.fetch(host, {"accept-encoding": "identity"})
        except Unanswered:
            pass
        return refusal(call.request, 502, "a replica did not answer; repeat the request when it is back")

    replies = await asyncio.gather(*map(ask, hosts))
    worst = max(replies, key=lambda reply: reply.status)
    refusals = [reply for reply in replies if reply.status in (401, 403)]
    if refusals and not any(reply.status < 400 for reply in replies):
        return refusals[0]
    if call.request.path.startswith(named.ROUTES):
        return worst if worst.status != 200 else _page(call.request, replies)
    answers = {host.name: _content(reply) for host, reply in zip(hosts, replies, strict=True)}
    failed = [host.name for host, reply in zip(hosts, replies, strict=True) if reply.status >= 300]
    status = worst.status if failed else 200
    return web.json_response({"replicas": answers, "failed": failed}, status=status)


def _content(reply: web.Response) -> object:
    try:
        return orjson.loads(reply.text or "")
    except orjson.JSONDecodeError:
        return reply.text


def _page(request: web.Request, replies: list[web.Response]) -> web.Response:
    """Merges the replicas' pages of caches. Each lists its own by name, from the one in the page token."""
    pages = [page for page in map(_content, replies) if isinstance(page, dict)]
    caches = sorted((c for page in pages for c in page.get("cachedContents", [])), key=lambda c: c["name"])
    size = request.query.get("pageSize", "")
    # A replica that has more sent a full page, which shows the size that it allows.
    full = [len(page["cachedContents"]) for page in pages if page.get("nextPageToken")]
    kept = caches[: min(full, default=(int(size) if size.isdecimal() else 0) or _PAGE_SIZE)]
    more = {"nextPageToken": kept[-1]["name"]} if kept and (full or len(kept) < len(caches)) else {}
    return web.json_response({"cachedContents": kept, **more})
