"""A list of C calls made in one release of the GIL.

I/O threads share the GIL with a scheduler that never sleeps, and each return to Python can wait a
whole switch interval (5 ms). So the reads and checksums of many blocks are listed first and then
made by one native loop.
"""

import ctypes
import errno
import os
from array import array

from radixkv.store import native

_FAILED = 2**64 - 1
_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_SPAN_BYTES = 8 * native.SPAN_WORDS
_PREADV, _PWRITEV, _FALLOCATE, _SEM_WAIT, _SEM_POST = map(
    native.libc_function, ("preadv", "pwritev", "fallocate", "sem_wait", "sem_post")
)
_sem_init = ctypes.PyDLL(None).sem_init  # too short to give up the GIL for
_sem_init.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint]


def _address_of(words: "array[int]") -> int:
    return words.buffer_info()[0]


class CallLimit:
    """Lets `width` system calls run at once.

    One that returns admits the next before its own checksums start, and with no need of the GIL, so
    the device stays busy while the CPU hashes.
    """

    def __init__(self, width: int) -> None:
        self._semaphore = array("Q", bytes(128))  # room for any libc's sem_t
        self.address = _address_of(self._semaphore)
        _sem_init(self.address, 0, width)


class Calls:
    """Calls to be made in order. Every read and write of an open store goes through `run`."""

    def __init__(self, kind: str, limit: CallLimit | None = None) -> None:
        self.kind = kind  # "read" or "write"
        self.size_bytes = 0
        self._limit = limit
        self._rows: list[int] = []
        self._transfers: list[tuple[int, int]] = []  # (index of the result, bytes asked for)
        self._holes: list[int] = []
        self._alive: list[object] = []

    def keep(self, thing: object) -> None:
        """Keeps a file open or a buffer allocated for as long as the calls can be made."""
        self._alive.append(thing)

    def add(self, function: int, first: int, end: int, argument: int) -> None:
        """Calls one of the loops in `native` on a table."""
        self._rows += (function, first, end, argument, 0, 0)

    def transfer_spans(self, fd: int, offset: int, first: int, end: int, size_bytes: int) -> None:
        """One preadv or pwritev of a table of spans, whose sizes add up to `size_bytes`."""
        self.size_bytes += size_bytes
        function = _PREADV if self.kind == "read" else _PWRITEV
        if self._limit:
            self._rows += (_SEM_WAIT, self._limit.address, 0, 0, 0, 0)
        self._rows += (function, fd, first, (end - first) // _SPAN_BYTES, offset, 0)
        self._transfers.append((len(self._rows) - 1, size_bytes))
        if self._limit:
            self._rows += (_SEM_POST, self._limit.address, 0, 0, 0, 0)

    def transfer(self, fd: int, offset: int, address: int, size_bytes: int) -> None:
        span = array("Q", (address, size_bytes))
        self.keep(span)
        self.transfer_spans(fd, offset, _address_of(span), _address_of(span) + _SPAN_BYTES, size_bytes)

    def write_bytes(self, fd: int, offset: int, data: bytes) -> None:
        buffer = array("B", data)
        self.keep(buffer)
        self.transfer(fd, offset, _address_of(buffer), len(data))

    def punch(self, fd: int, offset: int, size_bytes: int) -> None:
        """Gives the bytes back to the file system, then reserves fresh room if there is any."""
        self._rows += (_FALLOCATE, fd, _KEEP_SIZE | _PUNCH_HOLE, offset, size_bytes, 0)
        self._holes.append(len(self._rows) - 1)
        self._rows += (_FALLOCATE, fd, _KEEP_SIZE, offset, size_bytes, 0)

    def run(self) -> None:
        """Raises OSError if a call failed. A read past the end of a file is left for checksums to catch."""
        rows = array("Q", self._rows)
        first, words = rows.buffer_info()
        if words:
            native.run(first, first + 8 * words)
        for index in self._holes:
            if rows[index] & 0xFFFFFFFF:  # the result is a C int
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        for index, size_bytes in self._transfers:
            if rows[index] == _FAILED:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            if self.kind == "write" and rows[index] != size_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
