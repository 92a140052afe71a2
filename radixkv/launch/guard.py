"""Ends the server when the launcher ends, however it ends.

The launcher holds the other end of our standard input, and the kernel closes it even after `kill -9`.
This runs as a bare script, so it imports only the standard library.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

# A process stuck on a hung disk cannot die, and must not keep the launcher from exiting.
_TIMEOUT_S = 10.0


def members(session: int) -> list[int]:
    """The session's live processes. A session, unlike a process tree, keeps its orphans."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, _parent, _group, its_session, *_ = file.read().rpartition(b")")[2].split()
            # A dead main thread shows as a zombie while its other threads still hold locks and ports.
            if int(its_session) == session and (state != b"Z" or len(os.listdir(f"/proc/{name}/task")) > 1):
                found.append(int(name))
    return found


def end_session(session: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while (alive := members(session)) and time.monotonic() < deadline:
        for pid in alive:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def main(runtime_folder: str) -> None:
    # A service manager signals every process of the unit, and we must outlast the drain.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    for session in sys.stdin.read().split():
        end_session(int(session))
    shutil.rmtree(runtime_folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
