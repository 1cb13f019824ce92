"""The decay, in forms that keep its distance from 1, which rounding would otherwise lose."""

import math

import cutlass.cute as cute
from cutlass import Float32

from cute_kernels.primitives.numeric import LOG2_E, exp2, fma

EXPM1_RANGE = math.exp(-0.5)  # as far as one step's `log_decay` reaches


def log_decay(w: Float32) -> Float32:
    return -math.exp(-0.5) * cute.arch.rcp_approx(1.0 + exp2(w * -LOG2_E))


def expm1(x: Float32) -> Float32:
    """exp(x) - 1, to fp32's precision within EXPM1_RANGE of zero."""
    series = Float32(1.0 / math.factorial(8))
    for power in range(7, 0, -1):
        series = fma(series, x, 1.0 / math.factorial(power))
    return series * x
