"""ColossalAI's RMSNorm functions. These round once, where ColossalAI's round three times."""

from torch import Tensor

import cute_kernels as ck

__all__ = ["fused_add_rms_layernorm", "rms_layernorm"]


def rms_layernorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    ck.rms_norm(input, weight, epsilon, out=out)


def fused_add_rms_layernorm(
    input: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> None:
    ck.fused_add_rms_norm(input, residual, weight, epsilon)
