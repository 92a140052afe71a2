"""A Llama-shaped decoder with random weights, in plain torch: enough to time a prefill."""

from typing import NamedTuple

import torch
from torch.nn import functional


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int


SHAPES = {"8b": Shape(32, 32, 8, 128, 14336, 128256), "tiny": Shape(2, 4, 2, 32, 256, 512)}


class Model:
    def __init__(self, shape: Shape, max_tokens: int, device: torch.device) -> None:
        self.shape = shape
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        hidden, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

        def weight(rows: int, columns: int) -> torch.Tensor:
            return torch.empty(rows, columns, device=device, dtype=self.dtype).normal_(std=columns**-0.5)

        self._embedding, self._head = weight(shape.vocabulary, hidden), weight(shape.vocabulary, hidden)
        self._layers = [
            (
                weight(hidden + 2 * kv_width, hidden),
                weight(hidden, hidden),
                weight(2 * shape.intermediate, hidden),
                weight(hidden, shape.intermediate),
            )
            for _ in range(shape.layers)
        ]
        speeds = 500_000.0 ** -torch.linspace(0, 1, shape.head_dim // 2, device=device)
        angles = torch.outer(torch.arange(max_tokens, device=device), speeds)[:, None]
        self._cos = torch.cat([angles.cos(), angles.cos()], -1).to(self.dtype)
        self._sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self.dtype)
        # The engine's pool: K or V, layer, token, head, channel.
        self.kv = torch.zeros(
            2, shape.layers, max_tokens, shape.kv_heads, shape.head_dim, device=device, dtype=self.dtype
        )

    def forward(self, tokens: torch.Tensor, start: int) -> torch.Tensor:
        """The last token's logits. If `start` is not 0, there is one token and `kv` holds those before it."""
        shape, end = self.shape, start + len(tokens)
        cos, sin, rotated_heads = self._cos[start:end], self._sin[start:end], shape.heads + shape.kv_heads
        x = self._embedding[tokens]
        for layer, (qkv, out, gate_up, down) in enumerate(self._layers):
            heads = functional.linear(functional.rms_norm(x, x.shape[1:]), qkv).view(
                len(x), -1, shape.head_dim
            )
            qk = heads[:, :rotated_heads]
            qk = torch.addcmul(qk * cos, qk.roll(shape.head_dim // 2, -1), sin)
            self.kv[0, layer, start:end] = qk[:, shape.heads :]
            self.kv[1, layer, start:end] = heads[:, rotated_heads:]
            q, k, v = (
                part[None].transpose(1, 2) for part in (qk[:, : shape.heads], *self.kv[:, layer, :end])
            )
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=start == 0, enable_gqa=True)
            x = torch.addmm(x, attended[0].transpose(0, 1).reshape(x.shape), out.T)
            gate, up = functional.linear(functional.rms_norm(x, x.shape[1:]), gate_up).chunk(2, -1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        return functional.linear(functional.rms_norm(x[-1], x.shape[1:]), self._head)
