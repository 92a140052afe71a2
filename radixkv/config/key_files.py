"""Tenants' API keys from files, such as a mounted Kubernetes secret. A file has one key on each line."""

import asyncio
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import aiofiles

from radixkv.config import tenants
from radixkv.config.errors import ConfigError
from radixkv.config.settings import Settings

TIMEOUT_S = 10.0
MOST_CHARACTERS = 65_536
_THREADS = 8


async def with_keys(settings: Settings) -> Settings:
    """These settings, with the keys in each tenant's files added to its own. Raises ConfigError."""
    owners = {path: name for name, tenant in settings.tenants.items() for path in tenant.api_key_files}
    if not owners:
        return settings
    keys = await _read_all(owners)
    completed = dict(settings.tenants)
    for name, tenant in completed.items():
        if found := [key for path in tenant.api_key_files for key in keys[path]]:
            completed[name] = tenant.model_copy(update={"api_keys": (*tenant.api_keys, *found)})
    tenants.check(completed, settings.sglang, {})
    return settings.model_copy(update={"tenants": completed})


async def _read_all(owners: dict[Path, str]) -> dict[Path, list[str]]:
    # A read from a mount that hangs keeps its thread, so these are not the event loop's shared ones.
    threads, keys = ThreadPoolExecutor(_THREADS, "radixkv-keys"), {}
    turns = asyncio.Semaphore(_THREADS)  # bounds the open files
    reads = {path: asyncio.create_task(_read(path, threads, turns)) for path in owners}
    try:
        for path, read in reads.items():
            try:
                # Shielded, because a cancelled read would wait to close its file.
                keys[path] = await asyncio.wait_for(asyncio.shield(read), TIMEOUT_S)
            except (TimeoutError, ValueError) as error:
                cause = str(error) or f"reading {path} took over {TIMEOUT_S:g} s"
                raise ConfigError(cause, f"tenants.{owners[path]}.api-key-files") from None
    finally:
        for read in reads.values():
            read.cancel()
        ended = asyncio.gather(*reads.values(), return_exceptions=True)
        ended.add_done_callback(lambda _: threads.shutdown(wait=False))
    return keys


async def _read(path: Path, threads: Executor, turns: asyncio.Semaphore) -> list[str]:
    """Raises ValueError, which never quotes the file's content."""
    try:
        async with turns, aiofiles.open(path, encoding="utf-8-sig", executor=threads) as file:
            text = await file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{path} is longer than the limit of {MOST_CHARACTERS:,} characters")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    keys = {number: line for number, line in lines if line and not line.startswith("#")}
    if not keys:
        raise ValueError(f"{path} holds no key")
    for number, key in keys.items():
        if not tenants.KEY.fullmatch(key):
            raise ValueError(f"{path}: line {number}: {tenants.KEY_RULE}")
    return list(keys.values())
