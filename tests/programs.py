"""The programs and libraries that some tests need and pip does not bring.

`python3 tests/programs.py` fetches the missing ones into the user's cache, from the distribution's packages
or else from conda-forge. It needs no root, changes nothing outside that folder, and starts no service.
It uses only the standard library, so that it can run before anything is installed.
"""

import ctypes
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "radixkv", "test-programs")
# The first of these that is on PATH is used.
CONDA_CLIENTS = ("micromamba", "mamba", "conda")


class Source(NamedTuple):
    packages: str
    files: tuple[str, ...]  # patterns below the folder that the packages are unpacked into


class Need(NamedTuple):
    names: tuple[str, ...]  # any one will do: programs on PATH, or a shared library
    apt: Source | None = None
    conda: Source | None = None


def _library(name, apt, conda):
    return Need((name,), Source(apt, (f"**/{name}",)), Source(conda, (f"lib/{name}",)))


def _program(name, apt=None, conda=None):
    return Need((name,), apt and Source(apt, (f"**/bin/{name}",)), conda and Source(conda, (f"bin/{name}",)))


NEEDS = {
    "valkey": Need(
        ("valkey-server", "redis-server"),
        Source("redis-server redis-tools", ("usr/bin/redis-server", "usr/bin/redis-benchmark")),
        Source("valkey-server", ("bin/valkey-server", "bin/valkey-benchmark")),
    ),
    "openssl": _program("openssl", "openssl", "openssl"),
    "ss": _program("ss", "iproute2"),
    "promtool": _program("promtool", "prometheus", "prometheus"),
    "llama-server": _program("llama-server", conda="llama.cpp=*=cpu*"),
    # Debian's /usr/bin/chromium is a script that only looks in the system's folders.
    "chromium": Need(
        ("chromium", "chromium-browser"), Source("chromium chromium-common", ("usr/lib/chromium/chromium",))
    ),
    "libibverbs": _library("libibverbs.so.1", "libibverbs1", "rdma-core"),
    "libnuma": _library("libnuma.so.1", "libnuma1", "libnuma"),
    "libcurl": _library("libcurl.so.4", "libcurl4", "libcurl"),
}
MOONCAKE_LIBRARIES = ("libibverbs", "libnuma", "libcurl")


def _is_library(name):
    return ".so" in name


def _is_there(name):
    if not _is_library(name):
        return shutil.which(name) is not None
    with suppress(OSError):
        return bool((HOME / "lib" / name).exists() or ctypes.CDLL(name))
    return False


def have(need):
    return any(map(_is_there, NEEDS[need].names))


def how_to_get(need):
    apt, conda = NEEDS[need][1:]
    ways = [f"apt-get install {apt.packages}"] if apt else []
    ways += [f"conda-forge's {conda.packages}"] if conda else []
    clients = " or ".join(["apt-get"] * bool(apt) + ["micromamba"] * bool(conda))
    return f"needs {need} ({', or '.join(ways)}); tests/run fetches it where {clients} works"


def needs(*names):
    """A mark that skips a test, saying how to get the first of these that is missing."""
    import pytest

    missing = [name for name in names if not have(name)]
    return pytest.mark.skipif(bool(missing), reason=how_to_get(missing[0]) if missing else "")


def activate():
    """Offers what was fetched to this process's children. The system's own programs come first."""
    os.environ["PATH"] += f"{os.pathsep}{HOME / 'bin'}"
    if any(HOME.glob("lib/*")):
        folders = [os.environ.get("LD_LIBRARY_PATH"), str(HOME / "lib")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def _unpack_with_apt(packages, root, lists):
    """Unpacks the packages, and those of their dependencies that the system lacks."""
    with tempfile.TemporaryDirectory(dir=HOME) as archives:
        options = f"Dir::State::Lists={lists}", f"Dir::Cache={archives}", "Debug::NoLocking=1"
        apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
        for folder in (lists, Path(archives, "archives")):
            (folder / "partial").mkdir(parents=True, exist_ok=True)
        if not any(lists.glob("*Packages*")):
            with suppress(subprocess.CalledProcessError):  # one broken source need not stop the others
                _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
        for archive in Path(archives).rglob("*.deb"):
            _run("dpkg-deb", "--extract", archive, root)
    return [*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*"), *root.glob("usr/lib/*/pulseaudio")]


def _unpack_with_conda(packages, root, _lists):
    client = next(filter(shutil.which, CONDA_CLIENTS), CONDA_CLIENTS[0])
    _run(client, "create", "-y", "-p", root, "--override-channels", "-c", "conda-forge", *packages)
    return []  # conda-forge's files find their own libraries


def _offer(file, library_folders):
    """Puts a library in lib/, or a script that runs a program in bin/, once it is seen to work."""
    search = f"LD_LIBRARY_PATH={os.pathsep.join(map(str, library_folders))}"
    if not _is_library(file.name):
        _run("env", search, file, "version" if file.name == "openssl" else "--version")
        script = HOME / "bin" / file.name
        script.write_text(f'#!/bin/sh\nexec env {shlex.join([search, str(file)])} "$@"\n')
        script.chmod(0o755)
        return
    _run("env", search, sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", file)
    for library in [file, *(each for folder in library_folders for each in folder.glob("*.so.*"))]:
        (HOME / "lib" / library.name).unlink(missing_ok=True)
        (HOME / "lib" / library.name).symlink_to(library)


def fetch(need, lists):
    """Tries each source in turn. Returns why each failed, or nothing once one has worked."""
    causes = []
    for source, unpack in zip(NEEDS[need][1:], (_unpack_with_apt, _unpack_with_conda), strict=True):
        if source is None:
            continue
        root = HOME / need
        shutil.rmtree(root, ignore_errors=True)
        try:
            folders = unpack(source.packages.split(), root, lists)
            for pattern in source.files:
                _offer(next(root.glob(pattern), root / pattern), folders)
            return []
        except subprocess.CalledProcessError as error:
            causes.append(f"{error.cmd[0]}: {(error.stderr or error.stdout).strip()[-300:]}")
        except OSError as error:
            causes.append(str(error))
    return causes


def main():
    for folder in ("bin", "lib"):
        (HOME / folder).mkdir(parents=True, exist_ok=True)
    activate()
    with (HOME / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=HOME) as lists:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for need in NEEDS:
            if not have(need):
                print(f"Fetching {need} into {HOME}", flush=True)
                if causes := fetch(need, Path(lists)):
                    print(f"Could not fetch {need}, so its tests will skip.", *causes, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
