"""Keeps a flush from answering 200 while the blocks that it dropped could come back after a restart."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixkv.core.commands import CountErasures
from radixkv.server import context
from radixkv.server.channel import Channel
from radixkv.server.errors import RefusedError, refusal

_ROUTES = ("/flush_cache", "/hicache/storage-backend/clear", "/clear_hicache_storage_backend")


class FlushMiddleware:
    """A store that does not answer is purged later. That is safe only if it was noted on disk."""

    def __init__(self, app: ASGIApp, channel: Channel) -> None:
        self._app, self._channel = app, channel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = context.current.get()
        if request is None or request.path not in _ROUTES:
            await self._app(scope, receive, send)
            return
        answer: list[Message] = []

        async def keep(message: Message) -> None:
            answer.append(message)

        await self._app(scope, receive, keep)
        try:
            if answer[0]["status"] == 200:
                await self._require_durable_purge()
        except RefusedError as error:
            await refusal(scope, error.status, str(error))(scope, receive, send)
        else:
            for message in answer:
                await send(message)

    async def _require_durable_purge(self) -> None:
        for ranks in await self._channel.run(CountErasures()):
            for rank in ranks:
                if rank.get("durable") is False:
                    cause = f"flushed blocks may hit again after a restart: {rank['problem']}; flush again"
                    raise RefusedError(503, cause)
