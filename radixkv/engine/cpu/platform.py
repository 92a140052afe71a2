"""An SGLang platform for any CPU. SGLang's own CPU engine needs kernels that are not published."""

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch.nn import Module

from radixkv.engine.cpu.architectures import ARCHITECTURES


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return True

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def post_load_model(self, model: Module) -> None:
        if type(model).__name__ in ARCHITECTURES and model.config.tie_word_embeddings:
            _tie_embeddings(model)
        # Torch's attention reads K and V from the pool alone, so MLA must always take its latent form.
        if any(hasattr(module, "dispatch_attn_forward_method") for module in model.modules()):
            from sglang.srt.models.deepseek_common import attention_backend_handler as mla

            mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)


def _tie_embeddings(model: Module) -> None:
    """SGLang does this only for architectures that are published so; the others would keep an empty head."""
    embedding = next(module for name, module in model.named_modules() if name.endswith(".embed_tokens"))
    if hasattr(model, "lm_head"):
        model.lm_head.weight = embedding.weight
