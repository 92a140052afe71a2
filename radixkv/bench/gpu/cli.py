"""The command line of `radixkv bench gpu`."""

import os
import platform
import time
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import click
import psutil

from radixkv.bench.gpu.cases import CASES, STAGES, GpuSetup, command_for
from radixkv.bench.gpu.runner import CaseResult, CaseRunner, GpuReport
from radixkv.config.errors import printable
from radixkv.config.flags import without_secrets
from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu
from radixkv.harness import options

_PACKAGES = ("radixkv", "sglang", "torch", "triton", "flashinfer-python", "sglang-kernel")


def _gpus() -> list[tuple[str, int]]:
    """Each GPU's name and bytes."""
    if not has_gpu():
        return []
    import torch

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(gpu.name, gpu.total_memory) for gpu in found]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _announce(case: CaseResult) -> None:
    """The first and last lines of a cause usually name it. The file has all of it."""
    first, *rest = (case.cause or "").splitlines() or [""]
    cause = printable(" ... ".join([first, *rest[-1:]]))
    click.echo(f"{case.name:<14} {case.status:<12} {case.seconds:4.0f} s  {cause}".rstrip())


@click.command("gpu")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default="radixkv-gpu.json",
    show_default=True,
    help="The result, rewritten whenever a case has news.",
)
@click.option(
    "--only",
    type=click.Choice(list(CASES), case_sensitive=False),
    multiple=True,
    help="Run only these cases.",
)
@click.option(
    "--seconds",
    type=click.IntRange(10, 86_400),
    default=520,
    show_default=True,
    help="The time for all cases. Each stage gets a share, and passes on what it leaves.",
)
@click.option(
    "--jobs", type=click.IntRange(1, 64), help="Untimed cases that run at once.  [default: half of the cores]"
)
@click.option("--rehearse", is_flag=True, help="Check this command itself with small shapes, even on a CPU.")
@options.flags_option
@options.scratch_option
def command(
    output: Path,
    only: tuple[str, ...],
    seconds: int,
    jobs: int | None,
    rehearse: bool,
    flags: JsonObject,
    scratch: Path | None,
) -> None:
    """Check and time radixkv on this host's GPU, in under nine minutes.

    First the tiers are checked on seeded models, then an 8B-shaped model is timed beside HiCache, and then
    each further kind of model and feature is checked. Nothing is downloaded. A case that this host cannot
    run is skipped, and one that fails or runs out of time does not stop the rest. Exits 1 if any did.
    """
    started_s, gpus, cores = time.monotonic(), _gpus(), len(os.sched_getaffinity(0))
    if not (gpus or rehearse):
        raise options.Refusal("this needs a CUDA GPU, and none was found; --rehearse runs it on the CPU")
    output = output.absolute()
    if not os.access(output.parent, os.W_OK):
        raise options.Refusal(f"cannot write {output}: its folder is missing or read-only")
    host = {
        "gpus": [{"name": name, "bytes": size} for name, size in gpus],
        "cores": cores,
        "memory_bytes": psutil.virtual_memory().total,
        "versions": _versions(),
        "flags": without_secrets(flags),
    }
    report = GpuReport(
        rehearse, host, seconds, [CaseResult(name) for name in CASES if name in (only or CASES)]
    )
    with options.scratch_folder(scratch, "gpu") as folder:
        setup = GpuSetup(str(folder), flags, rehearse, [size for _, size in gpus])
        for case in report.cases:
            if obstacle := CASES[case.name].obstacle(setup):
                case.status, case.cause = "skipped", obstacle
                _announce(case)
        command_of = partial(command_for, setup=setup)
        CaseRunner(report, command_of, folder, output, jobs or max(1, cores // 2), started_s, _announce).run(
            STAGES
        )
    click.echo(f"{'A rehearsal, with no figure of a GPU. ' if rehearse else ''}The result is in {output}")
    if not report.ok:
        raise SystemExit(1)
