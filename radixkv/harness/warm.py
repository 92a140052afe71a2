"""Starts CPU servers in a few seconds, by forking them from a process that has already imported SGLang.

`python -m radixkv.harness.warm SOCKET` is that process. `Server` uses it while RADIXKV_WARM_START names the
socket. Only libraries are imported ahead: the launcher, our hooks and the model load afresh in each fork.
"""

import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Client, Connection
from pathlib import Path
from socketserver import BaseRequestHandler, ForkingMixIn, UnixStreamServer

from radixkv.engine import cpu

VARIABLE = "RADIXKV_WARM_START"
# A health check that generates takes a second. Without byte-code, each start recompiles torch.
ENVIRONMENT = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", "PYTHONDONTWRITEBYTECODE": ""}
_READ_ON_IMPORT = ("PYTHON", "LD_", "SGLANG_", "CUDA_VISIBLE", "HF_", "GOMP_", "TORCH_", "TMPDIR", "XDG_")
_READ_IN_THE_FORK = ("PYTHONPATH", "SGLANG_TEST_RETRACT", "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR")
_AHEAD = ("sglang.launch_server", "sglang.srt.entrypoints.http_server", "sglang.srt.models.llama")
_libraries_files = {0, 1, 2}


class Forked:
    """What our callers use of `subprocess.Popen`. `status` gives the exit status once there is one."""

    def __init__(self, pid: int, status: Callable[[], int | None]) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._status = status

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._status()
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def launch(config: Path, log: Path, env: Mapping[str, str]) -> Forked | None:
    """The launcher's process, or None where a fork would differ from a fresh start."""
    if not env.get(VARIABLE):
        return None
    try:
        link = Client(env[VARIABLE])
        link.send((_imports_depend_on(env), config, log, dict(env)))
        return Forked(link.recv(), lambda: link.recv() if link.poll() else None)
    except (OSError, EOFError):
        return None


def _imports_depend_on(env: Mapping[str, str]) -> object:
    names = [
        name for name in env if name.startswith(_READ_ON_IMPORT) and not name.startswith(_READ_IN_THE_FORK)
    ]
    return (
        sys.prefix,
        {name: env[name] for name in names},
        [path for path in _paths(env) if not _is_hook(path)],
    )


def _paths(env: Mapping[str, str]) -> list[Path]:
    return [Path(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]


def _is_hook(folder: Path) -> bool:
    """Tests inject faults through a folder that holds no other code."""
    return [*folder.glob("*.py"), *folder.glob("*/__init__.py")] == [folder / "sitecustomize.py"]


def _open_files() -> set[int]:
    # The listing names its own descriptor too, which is closed by now.
    return {int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")}


def _fork(run: Callable[[], object], env: Mapping[str, str], first: Callable[[], object]) -> Forked:
    """Runs `first` and then `run` in a session of their own. Only `first` sees our files."""
    if pid := os.fork():

        def status() -> int | None:
            ended, code = os.waitpid(pid, os.WNOHANG)
            return os.waitstatus_to_exitcode(code) if ended else None

        return Forked(pid, status)
    code = 1
    try:
        os.setsid()
        first()
        # Their numbers stay taken. An inherited object that is collected later closes its number, and must
        # not find another file there.
        inherited, nothing = _open_files() - _libraries_files, os.open(os.devnull, os.O_RDONLY)
        for descriptor in inherited:
            os.dup2(nothing, descriptor, inheritable=False)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        os.environ.clear()
        os.environ.update(env)
        run()
        code = 0
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _fork_engine(env: Mapping[str, str], first: Callable[[], object]) -> Forked:
    def run() -> None:
        for folder in filter(_is_hook, _paths(env)):
            runpy.run_path(str(folder / "sitecustomize.py"))
        if threads := env.get("OMP_NUM_THREADS"):
            import_module("torch").set_num_threads(int(threads))
        scheduler = import_module("sglang.srt.managers.scheduler")
        for name in ("TEST_RETRACT", "TEST_RETRACT_INTERVAL", "TEST_RETRACT_NO_PREFILL_BS"):
            setattr(scheduler, name, getattr(scheduler.envs, f"SGLANG_{name}").get())
        import_module("radixkv.engine.arguments").main()

    return _fork(run, env, first)


class _Starter(BaseRequestHandler):
    """Starts one launcher and reports its end. If the caller hangs up first, the launcher is killed."""

    def handle(self) -> None:
        link = Connection(socket.dup(self.request.fileno()))
        depends_on, config, log, env = link.recv()
        if depends_on != self.server.depends_on:  # type: ignore[attr-defined]
            return

        def redirect() -> None:
            os.chdir(config.parent)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
            os.dup2(1, 2)

        def run() -> None:
            import_module("radixkv.launch.__main__").main([str(config)], obj=_fork_engine)

        launcher = _fork(run, env, redirect)
        with suppress(OSError):
            link.send(launcher.pid)
            while launcher.poll() is None and not link.poll(0.02):
                pass
        launcher.kill()
        with suppress(OSError):
            link.send(launcher.wait())


class _Listener(ForkingMixIn, UnixStreamServer):
    depends_on = _imports_depend_on(os.environ | ENVIRONMENT)


def main(address: str) -> None:
    # SGLang finds its schedulers by title, and titles cannot be set for the first time in a new environment.
    import_module("setproctitle").setproctitle("radixkv warm start")
    sys.dont_write_bytecode = False
    usual_mask = os.umask(0o077)
    listener = _Listener(address, _Starter)  # first, so that callers queue while we import
    os.umask(usual_mask)
    # SGLang settles on its platform while it is imported, and ours comes forward only under the launcher.
    os.environ.update(cpu.ENVIRONMENT | os.environ | ENVIRONMENT | {"RADIXKV_RUNTIME": ""})
    gc.disable()
    cpu.import_sglang()
    for name in _AHEAD:
        import_module(name)
    # For each hook SGLang searches every module for imported copies of its target. A method has none.
    registry = import_module("sglang.srt.plugins.hook_registry")
    search = registry._propagate_patch
    vars(registry)["_propagate_patch"] = lambda old, new, owner: (
        0 if isinstance(owner, type) else search(old, new, owner)
    )
    _libraries_files.update(_open_files() - {listener.fileno()})
    gc.freeze()
    gc.enable()
    listener.serve_forever()


if __name__ == "__main__":
    main(sys.argv[1])
