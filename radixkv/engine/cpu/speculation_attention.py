"""Attention for speculative decoding, as ordinary prefills and decodes on torch's attention back end."""

from copy import copy

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner


def as_prefill(batch: ForwardBatch) -> ForwardBatch:
    """A batch that verifies chains, with the lengths that a prefill of those chains would have."""
    width = batch.spec_info.draft_token_num
    prefill = copy(batch)
    prefill.extend_prefix_lens = batch.seq_lens
    prefill.extend_seq_lens = torch.full_like(batch.seq_lens, width)
    prefill.seq_lens = batch.seq_lens + width
    return prefill


class DraftAttention(TorchNativeAttnBackend):
    """A draft model's attention, with `drafted` tokens in the pool that the batch's lengths leave out."""

    prefill_attention_backend_str = decode_attention_backend_str = "torch_native"

    def __init__(self, runner: ModelRunner, drafted: int = 0) -> None:
        super().__init__(runner)
        self._drafted = drafted

    def forward_decode(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: RadixAttention,
        batch: ForwardBatch,
        *args: object,
        **options: object,
    ) -> torch.Tensor:
        step = copy(batch)
        step.seq_lens = batch.seq_lens + self._drafted
        self.init_forward_metadata(step)
        return super().forward_decode(q, k, v, layer, step, *args, **options)


class DraftSteps:
    """The back ends of a draft's decode steps. Its first token needs none: the last prefill gave it."""

    def __init__(self, runner: ModelRunner, steps: int) -> None:
        self.attn_backends = [DraftAttention(runner, drafted) for drafted in range(1, steps)]

    def init_forward_metadata(self, batch: ForwardBatch) -> None:
        """Does nothing, since a step's slots are only known once it runs."""
