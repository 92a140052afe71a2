"""Target: `TorchNativeAttnBackend`'s extend and decode.

Reason: stock pads the query to the whole sequence, so on a CPU a cache hit pays for most of a prefill. It
reads a window's pool at the slots of the full pool, which gives other tokens' KV, and it takes neither
sinks nor an indexer's choice. Cross and bidirectional attention stay stock's.
"""

from collections.abc import Callable, Sequence

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.cpu.attention import attend

BACKEND = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"

Stock = Callable[..., torch.Tensor]


@plugin_hook(f"{BACKEND}.forward_extend", HookType.AROUND)
@plugin_hook(f"{BACKEND}.forward_decode", HookType.AROUND)
def take_layer_options(
    stock: Stock,
    backend: TorchNativeAttnBackend,
    *args: object,
    sinks: torch.Tensor | None = None,
    topk_indices: torch.Tensor | None = None,
    **options: object,
) -> torch.Tensor:
    backend.layer_sinks, backend.layer_selection = sinks, topk_indices
    return stock(backend, *args, **options)


def _window_slots(backend: TorchNativeAttnBackend, slots: torch.Tensor) -> torch.Tensor:
    if not backend.use_sliding_window_kv_pool:
        return slots
    if hasattr(backend, "runner_ids"):  # SGLang 1.0
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.long())
    else:
        slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
    if not slots.all():
        raise RuntimeError("attention needs a page of the window that has been freed")
    return slots


def _attend_batch(
    backend: TorchNativeAttnBackend,
    batch: Sequence[torch.Tensor],
    new_tokens: list[int],
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    query, output, keys, values, slot_table, table_rows, lengths = batch
    selection, start = backend.layer_selection, 0
    for row, length, new in zip(table_rows.tolist(), lengths.tolist(), new_tokens, strict=True):
        span, slots = slice(start, start + new), slot_table[row, :length]
        if window is not None:
            slots = _window_slots(backend, slots[-(new + window) :])
        selected = None if selection is None else selection[span]
        output[span] = attend(
            query[span],
            keys,
            values,
            slots,
            scale,
            window=window,
            selected=selected,
            sinks=backend.layer_sinks,
        )
        start += new
    return output


@plugin_hook(f"{BACKEND}._run_sdpa_forward_extend", HookType.AROUND)
def extend(
    stock: Stock, backend: TorchNativeAttnBackend, *args: torch.Tensor, **options: int
) -> torch.Tensor:
    *batch, _prefix_lengths, new_tokens, encoder_lengths = args
    if encoder_lengths is not None or not options["causal"]:
        return stock(backend, *args, **options)
    return _attend_batch(
        backend, batch, new_tokens.tolist(), options["scaling"], options["sliding_window_size"]
    )


@plugin_hook(f"{BACKEND}._run_sdpa_forward_decode", HookType.AROUND)
def decode(
    stock: Stock, backend: TorchNativeAttnBackend, *args: torch.Tensor, **options: int
) -> torch.Tensor:
    *batch, encoder_lengths = args
    if encoder_lengths is not None:
        return stock(backend, *args, **options)
    return _attend_batch(
        backend, batch, [1] * len(batch[-1]), options["scaling"], options["sliding_window_size"]
    )
