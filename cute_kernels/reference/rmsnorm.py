"""RMSNorm in float64."""

from typing import Any

from torch import Tensor

from cute_kernels.reference.numeric import round_to, scale_value


def normalise(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float = 0.0) -> Tensor:
    x = x.double()
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * (weight.double() + weight_offset)


def run(call: Any) -> None:
    source, out = call.x, call.x if call.out is None else call.out
    if call.residual is not None:
        source = call.residual.copy_(call.x.float() + call.residual.float())
    exact = normalise(source, call.weight, call.eps, call.weight_offset)
    out.copy_(round_to(exact / scale_value(call.out_scale), out.dtype))
