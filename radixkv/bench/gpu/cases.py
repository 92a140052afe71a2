"""The list of cases, the most telling first. A new feature adds its case to CASES and to a stage."""

import shutil
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec

from radixkv.bench.gpu import checks, timings
from radixkv.bench.gpu.runner import FINDINGS_FILE, CaseGroup, Finding
from radixkv.bench.serve import llama_weights
from radixkv.bench.serve.workloads import Scale
from radixkv.config.json_types import JsonObject
from radixkv.harness import options, seeded
from radixkv.harness.server import merged

_GIB = 1 << 30
# SGLang's defaults capture graphs for hundreds of sizes, which takes longer than a case has.
_FEW_GRAPHS = {"cuda-graph-max-bs-decode": 8, "cuda-graph-max-bs-prefill": 64, "max-running-requests": 8}
_EAGER = {"cuda-graph-backend-decode": "disabled", "cuda-graph-backend-prefill": "disabled"}
_GRAPHS = {"cuda-graph-backend-decode": "full", "decode-log-interval": 1}

# So that a prompt leaves windows or states behind at several depths.
_CHUNKED = {"chunked-prefill-size": 256}


class GpuSetup(msgspec.Struct):
    scratch: str
    flags: JsonObject  # the user's, which a case overrides only where they would defeat it
    rehearsal: bool
    gpu_bytes: list[int]  # of each GPU

    @property
    def prefix_tokens(self) -> int:
        return 512 if self.rehearsal else 2048

    def flags_with(self, flags: JsonObject) -> JsonObject:
        dtype = {"dtype": "bfloat16"} if self.gpu_bytes else {}
        return merged(_FEW_GRAPHS, dtype, self.flags, flags)

    def small(self, kind: str, flags: JsonObject) -> JsonObject:
        return options.model_settings(f"seeded:{kind}", self.flags_with(flags))

    def large(self) -> JsonObject:
        config = seeded.CONFIGS["llama"] if self.rehearsal else llama_weights.LLAMA_8B
        folder = llama_weights.write(config, Path(self.scratch, "weights"))
        return {"model": str(folder), "sglang": self.flags_with({})}


class GpuCase(NamedTuple):
    run: Callable[[GpuSetup], Iterator[Finding]]
    modules: tuple[str, ...] = ()  # which it needs on a GPU
    gpus: int = 1
    gpu_gib: int = 0
    disk_gib: int = 0
    on_a_cpu: bool = True

    def obstacle(self, setup: GpuSetup) -> str | None:
        """Why this host cannot run the case, if it cannot."""
        if not setup.gpu_bytes:
            return None if self.on_a_cpu else "it needs a GPU, and a CPU has no stand-in for it"
        if missing := [module for module in self.modules if find_spec(module) is None]:
            return f"{missing[0]} is not installed"
        if len(setup.gpu_bytes) < self.gpus:
            return f"it needs {self.gpus} GPUs, and this host has {len(setup.gpu_bytes)}"
        if not setup.rehearsal and setup.gpu_bytes[0] < self.gpu_gib * _GIB:
            return f"it needs {self.gpu_gib} GiB of GPU memory"
        if not setup.rehearsal and shutil.disk_usage(setup.scratch).free < self.disk_gib * _GIB:
            return f"it needs {self.disk_gib} GiB of disk; choose another with --scratch"
        return None


def _self_test(flags: JsonObject, env: dict[str, str] | None = None) -> GpuCase:
    return GpuCase(lambda setup: checks.self_test(setup.small("llama", flags), setup.prefix_tokens, env))


def _with_graphs(flags: JsonObject, modules: tuple[str, ...] = ()) -> GpuCase:
    def run(setup: GpuSetup) -> Iterator[Finding]:
        yield from _self_test(_GRAPHS | flags).run(setup)
        yield checks.graphs_ran()

    return GpuCase(run, modules, on_a_cpu=False)


def _walk(kind: str, flags: JsonObject, *, by_traffic: bool = False) -> GpuCase:
    def run(setup: GpuSetup) -> Iterator[Finding]:
        settings = setup.small(kind, flags)
        return checks.tier_walk(
            settings, setup.prefix_tokens, by_traffic=by_traffic, picture=kind == "images"
        )

    return GpuCase(run)


def _sparse(setup: GpuSetup) -> Iterator[Finding]:
    """CUDA's kernels fix the widths, and pick 2,048 tokens. The index matters only for a longer prefix."""
    if setup.gpu_bytes:
        return checks.tier_walk(setup.small("sparse-full-width", {}), 4096)
    return checks.tier_walk(setup.small("sparse", {}), setup.prefix_tokens)


def _int8(setup: GpuSetup) -> Iterator[Finding]:
    """The compiled kernels against the reference, and then a server that uses them."""
    from radixkv.engine.packing import check

    for shape in check.SHAPES if setup.gpu_bytes else ():
        yield Finding(
            f"kernels, {shape.dtype}, width {shape.width}", list(check.differences(shape, "cuda")), {}
        )
    packed = merged(setup.small("llama", _EAGER), {"kv-cache": {"compression": "int8"}})
    yield from checks.self_test(packed, setup.prefix_tokens)


def _first_token(setup: GpuSetup) -> Iterator[Finding]:
    return timings.first_token(setup.large(), 1024 if setup.rehearsal else 4096)


def _throughput(setup: GpuSetup) -> Iterator[Finding]:
    # Pools of 2 and 4 GiB, under conversations of 8 GiB.
    scale = Scale(16, 128, 2, 1024, 2048) if setup.rehearsal else Scale(120, 4096, 2, 16_384, 32_768)
    return timings.throughput(setup.large(), scale)


def _turns(setup: GpuSetup) -> Iterator[Finding]:
    scale = Scale(24, 128, 2, 1024, 2048) if setup.rehearsal else Scale(120, 2048, 2, 16_384, 32_768)
    return timings.turns(setup.large(), scale)


CASES = {
    "walk": _walk("llama", _EAGER, by_traffic=True),
    "selftest": _self_test(_EAGER),
    "exclusive": GpuCase(
        lambda setup: checks.exclusive_tiers(setup.small("llama", _EAGER), setup.prefix_tokens)
    ),
    "int8": GpuCase(_int8),
    "graphs": _with_graphs({}),
    "flashinfer": _with_graphs({"attention-backend": "flashinfer"}, ("flashinfer",)),
    # It also writes the weights and compiles the kernels that the timings need.
    "walk-8b": GpuCase(
        lambda setup: checks.tier_walk(setup.large(), setup.prefix_tokens), gpu_gib=32, disk_gib=20
    ),
    # Only here are answers held against those of no cache. SGLang's fused kernels take 16-bit types, and
    # Triton's attention would round float32 to TF32.
    "float32": _self_test(
        _EAGER | {"dtype": "float32", "attention-backend": "torch_native"},
        {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch"},
    ),
    "fp8": _self_test(_EAGER | {"kv-cache-dtype": "fp8_e4m3"}),
    "first-token": GpuCase(_first_token, gpu_gib=44, disk_gib=36),
    "throughput": GpuCase(_throughput, gpu_gib=72, disk_gib=20),
    "turns": GpuCase(_turns, gpu_gib=48, disk_gib=20),
    "window": _walk("window", _CHUNKED),
    "state": _walk("state", _CHUNKED | {"max-mamba-cache-size": 48}),
    "sparse": GpuCase(_sparse, modules=("deep_gemm",)),
    "images": _walk("images", {"mm-attention-backend": "sdpa"}),
    "speculation": _walk("eagle", {}),
    "data-parallel": _walk("llama", {"dp-size": 2})._replace(gpus=2),
}
STAGES = (
    CaseGroup(
        33, ["walk", "selftest", "exclusive", "int8", "graphs", "flashinfer", "walk-8b", "float32", "fp8"]
    ),
    CaseGroup(16, ["first-token"]),
    CaseGroup(19, ["throughput"]),
    CaseGroup(14, ["turns"]),
    CaseGroup(18, ["window", "state", "sparse", "images", "speculation", "data-parallel"]),
)


def command_for(name: str, setup: GpuSetup) -> list[str]:
    """The setup travels in a file, since its flags may hold a key."""
    file = Path(setup.scratch, f"{name}.json")
    file.write_bytes(msgspec.json.encode(setup))
    return [sys.executable, "-c", f"from {__name__} import main; main()", name, str(file)]


def main() -> None:
    """Runs one case in the current folder. The runner starts it with `command_for`."""
    name, file = sys.argv[1:]
    setup = msgspec.json.decode(Path(file).read_bytes(), type=GpuSetup)
    with Path(FINDINGS_FILE).open("ab", buffering=0) as findings:
        for finding in CASES[name].run(setup):
            findings.write(msgspec.json.encode(finding) + b"\n")
