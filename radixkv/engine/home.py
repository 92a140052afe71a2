"""A stand-in for the home folder, where SGLang, torch and their kernel compilers keep caches."""

import os
import site
from pathlib import Path

from radixkv.config import disk


def is_usable() -> bool:
    """False under a read-only root, and for a user id that has no home."""
    home = Path(os.path.expanduser("~"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    return home.is_absolute() and disk.is_writable(home / ".cache") and disk.is_writable(cache.absolute())


def moved_to(folder: str) -> dict[str, str]:
    """The variables that send those caches to `folder`, while installed packages and models stay in reach."""
    models = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")
    return user_name() | {
        "HOME": folder,
        "XDG_CACHE_HOME": f"{folder}/.cache",
        "PYTHONUSERBASE": site.getuserbase(),
        "HF_HOME": os.environ.get("HF_HOME")
        or (str(models) if os.path.isdir(models) else f"{folder}/models"),
        "HF_MODULES_CACHE": f"{folder}/modules",
    }


def user_name() -> dict[str, str]:
    """Torch names a folder after the user, and fails for a user id that /etc/passwd does not list."""
    return {"USER": os.environ.get("USER") or f"uid-{os.getuid()}"}
