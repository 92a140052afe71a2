"""Target: the kernels of Kimi's delta attention, a gated delta net whose decay differs by channel.

Reason: they are written in Triton. Transformers also saves the model's dense layers under another name.
"""

import re
from collections.abc import Iterable

import torch
from radixkv_patches import cpu_delta_net
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

KERNEL = "sglang.srt.layers.attention.linear.kernels.kda_triton.TritonKDAKernel"

TritonKDAKernel.supports_packed_decode = False


@plugin_hook(f"{KERNEL}.extend", HookType.REPLACE)
def extend(
    kernel: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    **options: torch.Tensor,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`g` and `beta` come before their activations. `track_state` takes the states that SGLang keeps."""
    if options.get("lower_bound") is not None:
        raise NotImplementedError("a lower bound on the decay needs a GPU")
    heads = v.shape[2]
    a_log, dt_bias = options["A_log"].view(heads, 1), options["dt_bias"].view(heads, -1)
    gates = cpu_delta_net.gates(a_log, g.reshape(k.shape[1:]), beta.reshape(-1, heads), dt_bias)
    output, _, states = cpu_delta_net.extend(kernel, q, k, v, *gates, **options)
    if options.get("track_state") is not None:
        options["track_state"][options["track_chunk_idx"] >= 0] = states[0, options["track_ssm_h_src"]]
    return (output, states) if options.get("return_intermediate_states") else output


@plugin_hook(f"{KERNEL}.decode", HookType.REPLACE)
def decode(
    kernel: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    **options: torch.Tensor,
) -> torch.Tensor:
    return extend(kernel, q, k, v, a, b, **options)


@plugin_hook("sglang.srt.models.kimi_linear.KimiLinearForCausalLM.load_weights", HookType.BEFORE)
def rename_dense_layers(
    model: object, weights: Iterable[tuple[str, torch.Tensor]]
) -> tuple[tuple[object, ...], dict[str, object]]:
    dense = re.compile(r"block_sparse_moe(?=\.\w+_proj\.)")
    return (model, ((dense.sub("mlp", name), weight) for name, weight in weights)), {}


@plugin_hook("sglang.srt.layers.moe.fused_moe_native.moe_forward_native")
def scale_experts(output: torch.Tensor, layer: torch.nn.Module, *_: object) -> torch.Tensor:
    """The model leaves this factor to the experts' kernel, and torch's fallback omits it."""
    return output * layer.moe_runner_config.routed_scaling_factor
