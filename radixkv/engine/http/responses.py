"""The responses that SGLang keeps in memory for `/v1/responses`."""

import asyncio

from starlette.datastructures import State

from radixkv.tenancy.isolation import owns_response


class SglangResponses:
    def __init__(self, state: State) -> None:
        """`state` is the app's. It has no such route if SGLang could not set that up."""
        self._state = state

    def running(self, response_id: str) -> asyncio.Task[object] | None:
        serving = getattr(self._state, "openai_serving_responses", None)
        return serving.background_tasks.get(response_id) if serving else None

    def erase(self, tenant: str) -> int:
        serving = getattr(self._state, "openai_serving_responses", None)
        stores = (serving.response_store, serving.msg_store) if serving else ()
        own = {name for store in stores for name in store if owns_response(tenant, name)}
        for store in stores:
            for name in own:
                store.pop(name, None)
        return len(own)
