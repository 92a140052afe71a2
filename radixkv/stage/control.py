"""The admin's calls that change a running router."""

import logging
from dataclasses import dataclass

import msgspec
from aiohttp import web

from radixkv.config.json_types import JsonObject
from radixkv.stage.hosts import parse_host
from radixkv.stage.members import Members
from radixkv.stage.proxy import Canary, Proxy
from radixkv.stage.relay import own_reply, refusal
from radixkv.stage.supervisor import Supervisor

logger = logging.getLogger(__name__)

ROUTE = "/radixkv/replicas"


class _Change(msgspec.Struct, forbid_unknown_fields=True):
    add: str | None = None  # [NAME=]URL
    remove: str | None = None
    canary: str | None = None  # RELEASE=N%, or "off"
    restart: list[str] | None = None  # an empty list means all


@dataclass
class Control:
    members: Members
    proxy: Proxy
    supervisor: Supervisor | None

    async def handle(self, request: web.Request, body: bytes) -> web.Response:
        # A web page cannot send PATCH to another origin unasked, which matters to a router without a key.
        if request.method != "PATCH":
            return refusal(request, 405, "this route takes PATCH")
        try:
            return own_reply(request, await self._apply(msgspec.json.decode(body, type=_Change)))
        except (ValueError, RecursionError) as error:
            return refusal(request, 400, str(error))

    async def _apply(self, change: _Change) -> JsonObject:
        if sum(value is not None for value in msgspec.structs.astuple(change)) != 1:
            raise ValueError("give one of add, remove, canary and restart")
        if change.add is not None:
            self.members.add(host := parse_host(change.add))
            return {"added": host.name}
        if change.remove is not None:
            if self.supervisor and self.supervisor.runs(self.members.named(change.remove)):
                raise ValueError(f"this stage runs {change.remove}; drain it instead")
            await self.members.remove(change.remove)
            return {"removed": change.remove}
        if change.canary is not None:
            return self._set_canary(change.canary)
        if self.supervisor is None:
            raise ValueError("only `radixkv stage` can restart replicas; this router did not start them")
        return {
            "restarted": await self.supervisor.restart(list(map(self.members.named, change.restart or ())))
        }

    def _set_canary(self, text: str) -> JsonObject:
        self.proxy.canary = canary = None if text.strip().lower() == "off" else Canary.parse(text)
        if canary is None:
            logger.info("there is no canary")
            return {"canary": None}
        logger.info("release %s has %g%% of the conversations", canary.release, 100 * canary.share)
        running = [host.name for host in self.proxy.ready() if host.status.release == canary.release]
        return {"canary": canary._asdict(), "ready": running}
