"""Records live traffic as an anonymous trace: keyed block hashes and timings, no text."""

import hashlib
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from radixkv.telemetry.spool import Spool
from radixkv.traces.engine import EngineProfile
from radixkv.traces.recorded import encode_recorded
from radixkv.traces.request import TraceRequest

_REQUEST_OVERHEAD_BYTES = 600  # the objects around a request's ids


class TraceRecorder:
    """Keeps the latest requests in memory and, given a path, appends every request to a file.

    The engine's ids follow from the tokens, so whoever guessed a prompt could confirm it. Ids leave this
    class only under a key that is never stored; the price is that they differ after a restart.

    `engine` describes the replica as it is now. Each line records it, so that `plan` needs only the file.
    """

    def __init__(
        self,
        path: Path | None,
        block_tokens: int,
        *,
        engine: Callable[[], EngineProfile | None] = lambda: None,
        window_bytes: int = 64 << 20,
    ) -> None:
        self._block_tokens, self._engine = block_tokens, engine
        self._keyed = hashlib.blake2s(key=secrets.token_bytes(32), digest_size=8)
        self._spool = Spool(path, file_bytes=1 << 30, old_files=1, queued_lines=2000) if path else None
        self._lock = threading.Lock()
        self._window: deque[TraceRequest] = deque()
        self._free_bytes = window_bytes

    @property
    def dropped(self) -> int:
        """Requests that did not reach the file."""
        return self._spool.dropped if self._spool else 0

    def record(self, request: TraceRequest) -> None:
        # Copies, since a view would keep its whole base alive, uncounted.
        request = _with_ids(request, np.copy)
        with self._lock:
            self._window.append(request)
            self._free_bytes -= _size_bytes(request)
            while self._free_bytes < 0:
                self._free_bytes += _size_bytes(self._window.popleft())
        if self._spool:
            engine = self._engine()
            self._spool.put(lambda: self._line(request, engine))

    def recent(self) -> Iterator[bytes]:
        """The latest requests, as lines of a trace. It hashes as it goes, so iterate off the event loop."""
        with self._lock:
            window = list(self._window)
        engine = self._engine()
        for request in window:
            yield self._line(request, engine)

    def close(self, timeout_s: float = 2.0) -> None:
        if self._spool:
            self._spool.close(timeout_s)

    def _line(self, request: TraceRequest, engine: EngineProfile | None) -> bytes:
        return encode_recorded(_with_ids(request, self._rekey), self._block_tokens, engine)

    def _rekey(self, ids: np.ndarray) -> np.ndarray:
        digests = []
        for block_id in ids.astype("<u8").view("V8").tolist():
            keyed = self._keyed.copy()
            keyed.update(block_id)
            digests.append(keyed.digest())
        return np.frombuffer(b"".join(digests), "<u8")


def _with_ids(request: TraceRequest, change: Callable[[np.ndarray], np.ndarray]) -> TraceRequest:
    repaired = request.repaired and _with_ids(request.repaired, change)
    return replace(request, ids=change(request.ids), output_ids=change(request.output_ids), repaired=repaired)


def _size_bytes(request: TraceRequest) -> int:
    own_bytes = request.ids.nbytes + request.output_ids.nbytes + _REQUEST_OVERHEAD_BYTES
    return own_bytes + (_size_bytes(request.repaired) if request.repaired else 0)
