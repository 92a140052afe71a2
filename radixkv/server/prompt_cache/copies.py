"""The routes by which a router copies pins and named caches from one replica to another."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import msgspec
from starlette.requests import Request

from radixkv.config.json_types import JsonObject
from radixkv.core import wire
from radixkv.server.errors import RefusedError
from radixkv.server.prompt_cache.handlers import Handler, caller
from radixkv.server.prompt_cache.versions import Versions


class Keeper(Protocol):
    """What keeps one kind of record."""

    versions: Versions

    def content(self, name: str) -> JsonObject | None:
        """What another replica needs of a record, or None if it has been deleted."""

    async def adopt(self, name: str, record: wire.Record) -> None:
        """Takes another replica's record, if it is newer. Raises ValueError or RefusedError to decline."""


@dataclass
class Copies:
    keepers: Mapping[str, Keeper]  # by kind
    restored: asyncio.Event  # set once the replica has read its own

    def digests(self) -> dict[str, str]:
        return {kind: keeper.versions.digest() for kind, keeper in self.keepers.items()}

    def handlers(self) -> dict[str, Handler]:
        return {
            f"GET {wire.VERSIONS_ROUTE}": self._versions,
            f"GET {wire.RECORD_ROUTE}": self._get,
            f"PUT {wire.RECORD_ROUTE}": self._put,
        }

    async def _versions(self, request: Request) -> JsonObject:
        return self._keeper(request).versions.listed()

    async def _get(self, request: Request) -> JsonObject:
        keeper, name = self._keeper(request), request.query_params.get("name", "")
        if (record := keeper.versions.record(name)) is None:
            raise RefusedError(404, "there is no such record")
        return msgspec.structs.asdict(record) | {"content": keeper.content(name)}

    async def _put(self, request: Request) -> JsonObject:
        record = msgspec.json.decode(caller().raw, type=wire.Record)
        await self.restored.wait()
        await self._keeper(request).adopt(request.query_params.get("name", ""), record)
        return {}

    def _keeper(self, request: Request) -> Keeper:
        if (keeper := self.keepers.get(request.query_params.get("kind", ""))) is None:
            raise ValueError(f"kind: this replica keeps {', '.join(self.keepers) or 'none'}")
        return keeper
