"""Other libraries' signatures, served by our operators. Switch by changing an import."""

from cute_kernels.compat import colossalai, flashinfer, rwkv7_wkv_fp32_v2, trtllm
from cute_kernels.compat._torch_ops import register_torch_ops

__all__ = ["colossalai", "flashinfer", "register_torch_ops", "rwkv7_wkv_fp32_v2", "trtllm"]
