"""What the CUDA driver says about this machine. It needs no torch, so the launcher can ask."""

import ctypes
import os
from functools import cache
from pathlib import Path

from radixkv.config import ConfigError

_LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100


@cache
def has_gpu() -> bool:
    """Whether the CUDA driver offers this process a device. It honours CUDA_VISIBLE_DEVICES.

    Raises ConfigError if a driver is there but fails: a GPU host must not quietly serve from its CPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (0, _NO_DEVICE):
        return count.value > 0
    text = ctypes.c_char_p()
    driver.cuGetErrorString(status, ctypes.byref(text))
    raise ConfigError(
        f"the CUDA driver failed with error {status} ({(text.value or b'unknown').decode()}); CUDA 13 needs"
        " NVIDIA driver 580 or later. To run on the CPU, set CUDA_VISIBLE_DEVICES to ''"
    )


def numa_node(gpu: int) -> int | None:
    """The NUMA node to which a GPU is attached, or None if that is not known. Call `has_gpu` first."""
    address = ctypes.create_string_buffer(32)
    if ctypes.CDLL(_LIBRARY).cuDeviceGetPCIBusId(address, len(address), gpu):
        return None
    file = Path("/sys/bus/pci/devices", address.value.decode().lower(), "numa_node")
    node = int(file.read_text()) if file.exists() else -1
    return node if node >= 0 else None
