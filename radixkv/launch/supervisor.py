"""Runs the engine as a child, stops it in order, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from radixkv.config import Settings, runtime
from radixkv.config.flags import Flags
from radixkv.config.origin import Origin
from radixkv.config.parallel import Parallelism
from radixkv.engine import cpu, cuda, home
from radixkv.launch import guard

ENGINE = (sys.executable, "-m", "radixkv.engine.arguments")
# For running requests to finish, on top of the time that the cache gets to write.
DRAIN_S = 60.0
# Unix sockets live in the runtime folder, and their paths end at 107 bytes.
_LONGEST_TEMP_PATH = 50


class Outcome(NamedTuple):
    status: int
    problem: str = ""


class EngineProcess(Protocol):
    """The part of `subprocess.Popen` that the supervisor uses."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self, timeout: float) -> int: ...
    def terminate(self) -> None: ...


# Takes the engine's environment, and a function that the new process must call first.
Start = Callable[[Mapping[str, str], Callable[[], object]], EngineProcess]


def spawn(
    env: Mapping[str, str], first: Callable[[], object], command: Sequence[str] = ENGINE
) -> EngineProcess:
    """Starts the engine in its own session, because SGLang signals its whole process group when it fails."""
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=env, start_new_session=True, preexec_fn=first
    )


def serve(
    settings: Settings,
    flags: Flags,
    places: Mapping[str, str],
    locks: Sequence[int] = (),
    start: Start = spawn,
    origin: Origin | None = None,
) -> Outcome:
    """Blocks until the server has ended. `places` tells where in the file each flag was set."""
    stops: list[float] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: stops.append(time.monotonic()))

    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="radixkv-", dir=parent))
    # The guard shares the locks, so they last until the server is gone even if we are killed.
    with subprocess.Popen(
        [sys.executable, "-I", "-S", guard.__file__, folder],
        stdin=subprocess.PIPE,
        start_new_session=True,
        pass_fds=locks,
    ) as watcher:
        assert watcher.stdin is not None
        runtime.write(folder, settings, flags, places, origin)
        to_guard = watcher.stdin.fileno()
        env = ({} if cuda.has_gpu() else cpu.ENVIRONMENT) | os.environ | home.user_name()
        env[runtime.VARIABLE] = str(folder)
        # The child names itself to the guard, so there is no moment at which killing us would lose it.
        child = start(env, lambda: os.write(to_guard, b"%d\n" % os.getpid()))
        # A follower stops when node 0 does, and node 0 may get its own signal later.
        drain_s = DRAIN_S * (2 if Parallelism.of(flags).is_follower else 1)
        try:
            outcome = _wait(child, stops, settings.kv_cache.shutdown_timeout_s + drain_s)
        finally:
            guard.end_session(child.pid)
            child.poll()
        refusal = folder / "refusal"
        return Outcome(2, refusal.read_text(encoding="utf-8").strip()) if refusal.exists() else outcome


def _wait(child: EngineProcess, stops: list[float], timeout_s: float) -> Outcome:
    told = False
    while (status := child.poll()) is None:
        if stops and not told:
            child.terminate()
            told = True
        # Wrappers such as `timeout` deliver one signal twice; only a later one means "stop now".
        if stops and stops[-1] - stops[0] > 1:
            return Outcome(1, "stopped at once on a second signal")
        if stops and time.monotonic() - stops[0] > timeout_s:
            return Outcome(1, f"the server had not stopped after {timeout_s:g} s, and was killed")
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.2)
    # SGLang ends even an orderly shutdown by killing itself, so its status then means nothing.
    if stops or status == 0:
        return Outcome(0)
    if status < 0:
        return Outcome(1, f"the server ended on signal {-status}; see its log above")
    return Outcome(1, f"the server ended with status {status}; see its log above")
