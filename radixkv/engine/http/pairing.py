"""On a prefill or a decode replica: which other replica a request is shared with, if any."""

import hmac
from array import array

from fastapi import FastAPI
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from radixkv.config import Settings, roles
from radixkv.core.keys import digest
from radixkv.engine.http import dispatch
from radixkv.server import context
from radixkv.server.context import PairingState
from radixkv.server.errors import refusal
from radixkv.server.identity import EngineIdentity


class Pairing:
    def __init__(self, settings: Settings, identity: EngineIdentity) -> None:
        self._role = roles.role(settings)
        self._prod = settings.kv_cache.mode == "prod"
        self._admin_key = str(settings.sglang.get("admin-api-key") or "")
        self._identity = identity

    def layer(self, app: ASGIApp) -> ASGIApp:
        async def read_headers(scope: Scope, receive: Receive, send: Send) -> None:
            owner, answer = context.current.get(), app
            if owner is not None and not owner.path.startswith("/radixkv/"):
                headers = Headers(scope=scope)
                given, key = headers.get(roles.PAIR_HEADER), headers.get(roles.KEY_HEADER, "")
                try:
                    owner.pairing = PairingState(None if given is None else roles.read_pair(given))
                except ValueError as error:
                    answer = refusal(scope, 400, str(error))
                if (
                    given
                    and self._admin_key
                    and not hmac.compare_digest(digest(key), digest(self._admin_key))
                ):
                    answer = refusal(scope, 403, f"pairing needs the admin key, in {roles.KEY_HEADER}")
            await answer(scope, receive, send)

        return read_headers

    def check(self, obj: GenerateReqInput, prompt_tokens: int) -> None:
        """Raises ValueError, which SGLang answers with a 400, if this replica cannot serve the request."""
        client = _client(obj)
        if client is None:
            return
        pair = _pair(client, obj)
        if pair is None and not (self._prod and self._role == "decode"):
            raise ValueError(f"this is a {self._role} replica; send the request through `radixkv route`")
        asks = getattr(obj, "return_logprob", False) and obj.logprob_start_len is not None
        # A router that pairs through the body takes them from the prefill replica's answer.
        if asks and pair is client.pair and 0 <= obj.logprob_start_len < prompt_tokens - 1:
            raise ValueError("a decode replica returns no logprobs for the prompt")

    def gives_rooms(self) -> bool:
        """Whether we choose the current request's room. Outside prod, one that its body names stays."""
        client = _client(None)
        return self._prod or (client is not None and client.pair is not None)

    def assign(self, request: TokenizedGenerateReqInput) -> None:
        """Names the request's partner, and the room in which the two meet."""
        client = _client(request)
        pair = None if client is None else _pair(client, request)
        if client is None or pair is None:
            # With a room and no host, a decode replica in prod computes the prompt itself.
            alone = self._prod and self._role == "decode"
            request.bootstrap_host = None if alone else FAKE_BOOTSTRAP_HOST
            request.bootstrap_room = request.bootstrap_room or 0
        elif self.gives_rooms():
            request.bootstrap_host, request.bootstrap_port = pair.prefill_host, pair.bootstrap_port
            request.bootstrap_room = self._room(client, pair, request)

    def _room(self, client: PairingState, pair: roles.Pair, request: TokenizedGenerateReqInput) -> int:
        """A room that two requests share only if they have the same weights, namespace and tokens.

        That matters because the decode replica caches whatever it is sent.
        """
        owner, tokens = context.current.get(), array("q", request.input_ids or ()).tobytes()
        prompt = digest(pair.nonce, self._identity.model, owner.namespace if owner else "", tokens)
        client.sent[prompt] += 1  # samples, and a batch, may repeat a prompt
        return int.from_bytes(digest(prompt, str(client.sent[prompt]))[:8], "little") >> 1


def _client(request: object) -> PairingState | None:
    owner = context.current.get()
    if owner is None:
        return None
    is_warm_up = owner.tenant is None and getattr(request, "bootstrap_host", None) == FAKE_BOOTSTRAP_HOST
    return None if is_warm_up else owner.pairing


def _pair(client: PairingState, request: GenerateReqInput | TokenizedGenerateReqInput) -> roles.Pair | None:
    """The request's partner. SGLang's own routers name it in the body, which a tenant may not do."""
    owner, room = context.current.get(), getattr(request, "bootstrap_room", None)
    if client.pair is not None or owner is None or owner.tenant is not None:
        return client.pair
    if room is None or not request.bootstrap_host:
        return None
    return roles.Pair(str(room), request.bootstrap_port, request.bootstrap_host)


current: Pairing


def install(app: FastAPI, settings: Settings) -> None:
    global current
    current = Pairing(settings, dispatch.current.server.identity)
    app.user_middleware.append(Middleware(current.layer))
