"""Keeps the policy's history across a clean restart."""

import logging
import os
from pathlib import Path

from radixkv.cache.ranks import RankGroup
from radixkv.policy import History
from radixkv.store.admin import HISTORY

logger = logging.getLogger(__name__)

_NAME, _DRAFT = HISTORY


def load(history: History, folder: Path, ranks: RankGroup) -> None:
    """Gives every rank the first one's saved history, since all must evict alike."""
    data = None
    try:
        if ranks.index == 0 and (folder / _NAME).exists():
            data = (folder / _NAME).read_bytes()
    except OSError as error:
        logger.warning("radixkv: starting without the saved history: %s", error)
    if data := ranks.all_gather(data)[0]:
        try:
            history.load(data)
        except ValueError as error:
            logger.warning("radixkv: starting without the saved history: %s", error)


def save(history: History, folder: Path, room_bytes: float) -> None:
    """Writes the history at shutdown. If it is too large, it forgets its blocks and keeps what it learned."""
    data = history.dump()
    if len(data) > room_bytes:
        history.clear()
        data = history.dump()
    try:
        (folder / _NAME).unlink(missing_ok=True)  # first, so that the two never take room together
        if len(data) <= room_bytes:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with open(os.open(folder / _DRAFT, flags, 0o600), "wb") as file:
                file.write(data)
            os.replace(folder / _DRAFT, folder / _NAME)
    except OSError as error:
        logger.warning("radixkv: could not save the history: %s", error)
