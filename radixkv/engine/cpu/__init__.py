"""Runs SGLang, HiCache included, on a machine with no GPU.

This module is imported by the launcher, so it imports neither torch nor SGLang.
"""

import os
import sys
from importlib import import_module

from radixkv.engine.cpu import modelled
from radixkv.engine.cuda import has_gpu

FLAGS: dict[str, object] = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "lora-backend": "torch_native",
    "dtype": "float32",  # 16-bit matrix products are very slow without AVX-512
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,  # else the scheduler spins on a core that the model needs
}
# Read as torch loads.
ENVIRONMENT = {
    # By default OpenMP's threads spin for milliseconds at each barrier, which makes the model ten times
    # slower whenever anything else, such as a disk thread, wants a core.
    "GOMP_SPINCOUNT": "1000",
    # SGLang compiles a few small functions on first use: a minute of C++ compiler for no gain.
    "TORCH_COMPILE_DISABLE": "1",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": __name__,
}


def activate() -> str | None:
    """SGLang's platform entry point: the platform class, or None to leave the choice to SGLang."""
    if "RADIXKV_RUNTIME" not in os.environ or has_gpu():
        return None
    return "radixkv.engine.cpu.platform.CpuPlatform"


def import_sglang() -> None:
    """Imports SGLang without the libraries that would add seconds to the start and go unused on a CPU."""
    if has_gpu():
        return
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        import torch

        # Even switched off, the decorator imports the whole compiler.
        torch.compile = lambda function=None, **_: function or (lambda later: later)
    # A None reads as "not installed". Transformers asks once, so the others can come back afterwards.
    others = {"scipy", "sklearn"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys({"flashinfer", *others}))  # type: ignore[arg-type]
    import_module("sglang")
    for name in others:
        del sys.modules[name]


def install() -> None:
    """Registers the hooks that stand in for CUDA. With a GPU it does nothing."""
    if has_gpu():
        return
    import radixkv_patches

    radixkv_patches.apply(
        "cpu_attention",
        "cpu_configs",
        "cpu_host_pool",
        "cpu_lora",
        "cpu_models",
        "cpu_processes",
        "cpu_streams",
    )
    if modelled.VARIABLE in os.environ:
        radixkv_patches.apply("cpu_modelled_gpu")
