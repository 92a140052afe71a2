"""An SGLang platform for any CPU. SGLang's own CPU engine needs kernels that are not published."""

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch.nn import Module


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
        # Torch's attention reads K and V from the pool alone, so MLA must always take its latent form.
        if any(hasattr(module, "dispatch_attn_forward_method") for module in model.modules()):
            from sglang.srt.models.deepseek_common import attention_backend_handler as mla

            mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
