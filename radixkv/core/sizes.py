"""Figures that the prod cache and its model in shadow mode both derive from the settings."""

import shutil

from radixkv.config.disk import nearest_existing
from radixkv.config.settings import KvCache


def tier_writes_per_day(cache: KvCache, bytes_per_token: int) -> float | None:
    """The write budget in multiples of the tier. Endurance is rated for the drive, which may be larger."""
    nvme = cache.nvme
    if nvme.drive_writes_per_day is None:
        return None
    drive_bytes = shutil.disk_usage(nearest_existing(nvme.path)).total
    return nvme.drive_writes_per_day * max(1.0, drive_bytes / nvme.size.bytes(bytes_per_token))
