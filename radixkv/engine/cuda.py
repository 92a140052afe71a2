"""Whether this process has a GPU. It imports neither torch nor SGLang, so the launcher can ask."""

import ctypes
from functools import cache


@cache
def has_gpu() -> bool:
    """Whether the CUDA driver offers this process a device. It honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int(0)
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
