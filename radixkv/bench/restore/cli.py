"""Times both ways to a first token at each prefix length, and prints where they break even."""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypedDict

import click

from radixkv.bench.store.common import flush_files, folder_option, scratch_folder
from radixkv.bench.store.contenders import finish, page_first, random_keys
from radixkv.store import Meta, NvmeStore, size_for

BLOCK_TOKENS = 16
MAX_TOKENS = 131072
Row = dict[str, float]


class RestoreReport(TypedDict):
    rounds: int
    bytes_per_token: int
    direct_io: bool
    zero_copy: bool
    lengths: list[Row]
    break_even_tokens: dict[str, int | None]


def break_even_tokens(rows: list[Row], key: str) -> int | None:
    """The length, interpolated, from which `key` stays ahead of prefill; None if it ends behind."""
    gains = [row["prefill_ms"] - row[key] for row in rows]
    losing = [at for at, gain in enumerate(gains) if gain <= 0]
    if not losing:
        return int(rows[0]["tokens"])
    if (last := losing[-1]) == len(rows) - 1:
        return None
    share = gains[last] / (gains[last] - gains[last + 1])
    return round(rows[last]["tokens"] + share * (rows[last + 1]["tokens"] - rows[last]["tokens"]))


class RestoreRig:
    """A model, a pinned page_first host pool and a store, all holding one prompt's KV."""

    def __init__(self, shape_name: str, max_tokens: int, device_name: str) -> None:
        import torch

        from radixkv.bench.restore.model import SHAPES, Model

        torch.manual_seed(0)
        device, shape = torch.device(device_name), SHAPES[shape_name]
        on_gpu = device.type == "cuda"
        self.synchronize: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
        self.model = Model(shape, max_tokens + 1, device)
        self.prompt = torch.randint(shape.vocabulary, (max_tokens + 1,), device=device)
        self.model.forward(self.prompt[:max_tokens], 0)
        self.original = self.model.kv[:, :, :max_tokens].transpose(1, 2).contiguous()
        self.staging = torch.empty_like(self.original)
        self.host = torch.empty(self.original.shape, dtype=self.model.dtype, pin_memory=on_gpu)
        self.host.copy_(self.original)
        self.keys = random_keys(max_tokens // BLOCK_TOKENS)
        self.block_bytes = self.host.nbytes // len(self.keys)
        self.pages = page_first(self.host.data_ptr(), len(self.keys), self.block_bytes)

    def _milliseconds(self, step: Callable[[], object]) -> float:
        self.synchronize()
        started_s = time.perf_counter()
        step()
        self.synchronize()
        return (time.perf_counter() - started_s) * 1e3

    def _upload(self, tokens: int) -> None:
        for half in range(2):
            self.staging[half, :tokens].copy_(self.host[half, :tokens], non_blocking=True)
            self.model.kv[half, :, :tokens] = self.staging[half, :tokens].transpose(0, 1)

    def trial(self, store: NvmeStore, tokens: int) -> Row:
        """Both ways to the first token of a prompt that is one token longer than its cached prefix."""
        blocks, forward = tokens // BLOCK_TOKENS, self.model.forward
        pages = self.pages._replace(addresses=self.pages.addresses[:blocks])
        # Prefill is spared the extra token, whose odd length would slow its matrix products.
        row = {"prefill_ms": self._milliseconds(partial(forward, self.prompt[:tokens], 0))}
        self.host[:, :tokens] = 0
        self.model.kv.zero_()
        flush_files(store.path)
        row["read_ms"] = self._milliseconds(lambda: finish(store.get(self.keys[:blocks], pages)))
        row["upload_ms"] = self._milliseconds(partial(self._upload, tokens))
        row["last_token_ms"] = self._milliseconds(partial(forward, self.prompt[tokens : tokens + 1], tokens))
        row["from_host_ms"] = row["upload_ms"] + row["last_token_ms"]
        row["from_nvme_ms"] = row["read_ms"] + row["from_host_ms"]
        if not self.model.kv[:, :, :tokens].transpose(1, 2).equal(self.original[:, :tokens]):
            raise RuntimeError("the restored KV differs from what was stored")
        return row


def measure(rig: RestoreRig, parent: Path, rounds: int, limit_s: float) -> RestoreReport:
    max_tokens, size_bytes = len(rig.keys) * BLOCK_TOKENS, size_for(len(rig.keys), rig.block_bytes)
    lengths = [*(2**power for power in range(4, 18) if 2**power < max_tokens), max_tokens]
    trials: dict[int, list[Row]] = {tokens: [] for tokens in lengths}
    deadline_s = time.monotonic() + limit_s
    with scratch_folder(parent, size_bytes) as folder:
        store = NvmeStore(folder, identity=b"bench", block_bytes=rig.block_bytes, size_bytes=size_bytes)
        try:
            finish(store.put(rig.keys, rig.pages, Meta(0)))
            for turn in range(rounds + 1):  # the first warms each length's kernels
                for tokens in lengths:
                    trials[tokens].append(rig.trial(store, tokens))
                if turn and time.monotonic() > deadline_s:
                    break
            stats = store.stats()
        finally:
            store.close()

    rows = []
    for tokens, (_, *own) in trials.items():
        row = {"tokens": tokens} | {key: statistics.median(trial[key] for trial in own) for key in own[0]}
        megabytes, spare_ms = (
            tokens // BLOCK_TOKENS * rig.block_bytes / 1e6,
            row["prefill_ms"] - row["from_host_ms"],
        )
        row["read_gb_per_s"] = megabytes / row["read_ms"]
        if spare_ms > 0:
            row["needed_gb_per_s"] = megabytes / spare_ms
        rows.append(row)
    return {
        "rounds": len(trials[max_tokens]) - 1,
        "bytes_per_token": rig.block_bytes // BLOCK_TOKENS,
        "direct_io": bool(stats["direct_io"]),
        "zero_copy": not stats["copied_blocks_total"],
        "lengths": rows,
        "break_even_tokens": {
            "host-memory": break_even_tokens(rows, "from_host_ms"),
            "nvme": break_even_tokens(rows, "from_nvme_ms"),
        },
    }


def _print(report: RestoreReport) -> None:
    columns = {
        "prefill ms": "prefill_ms",
        "from NVMe ms": "from_nvme_ms",
        "from host ms": "from_host_ms",
        "disk GB/s": "read_gb_per_s",
        "GB/s to tie": "needed_gb_per_s",
    }
    click.echo(f"{'tokens':>7}" + "".join(f"{title:>14}" for title in columns))
    for row in report["lengths"]:
        cells = (f"{row[key]:.2f}" if key in row else "-" for key in columns.values())
        click.echo(f"{row['tokens']:7}" + "".join(f"{cell:>14}" for cell in cells))
    for tier, tokens in report["break_even_tokens"].items():
        verdict = f"from about {tokens} tokens" if tokens else f"none; prefill wins at {row['tokens']} tokens"
        click.echo(f"Break-even for {tier}: {verdict}")


@click.command("restore")
@folder_option
@click.option(
    "--max-tokens",
    type=click.IntRange(BLOCK_TOKENS, MAX_TOKENS),
    default=32768,
    show_default=True,
    help="The longest prefix. A token takes 128 KiB of disk and of pinned memory.",
)
@click.option("--rounds", type=click.IntRange(1, 100), default=5, show_default=True)
@click.option(
    "--seconds",
    type=click.IntRange(1),
    default=120,
    show_default=True,
    help="Start no new round after this long.",
)
@click.option("--tiny", is_flag=True, help="Check the benchmark itself with a toy model, which needs no GPU.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(folder: Path, max_tokens: int, rounds: int, seconds: int, tiny: bool, as_json: bool) -> None:
    """Time NVMe to pinned memory to GPU against prefill of an 8B-shaped model, by prefix length."""
    import torch

    on_gpu, shape = torch.cuda.is_available(), "tiny" if tiny else "8b"
    if not (on_gpu or tiny):
        raise click.UsageError(
            "this needs a CUDA GPU, and torch finds none. `bench store` measures the disk alone."
        )
    if not on_gpu:
        torch.set_num_threads(1)  # a toy model spends longer waking threads than computing
    try:
        with torch.inference_mode():
            rig = RestoreRig(shape, max_tokens // BLOCK_TOKENS * BLOCK_TOKENS, "cuda" if on_gpu else "cpu")
            report = measure(rig, folder, rounds, seconds)
    except torch.OutOfMemoryError:
        raise click.UsageError(
            "the GPU is out of memory: the weights take 16 GB; lower --max-tokens"
        ) from None
    device = torch.cuda.get_device_name() if on_gpu else "the CPU"
    if as_json:
        click.echo(json.dumps({"shape": shape, "device": device, **report}, indent=2))
    else:
        click.echo(f"{shape} shape on {device}; medians of {report['rounds']} rounds")
        _print(report)
