"""Softmax weights on their way to the second product, as its B operand in shared memory."""

import cutlass.cute as cute
from cutlass import Uint16

from cute_kernels.attention.fragments import Fragments
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import pack_fp8, unpack_fp8


def store_weights(weights: cute.Tensor, fragments: Fragments, shared: SharedMemory) -> None:
    for row in range(fragments.rows):
        for token in range(fragments.tokens):
            value = weights[token, row].to(shared.p.element_type)
            shared.p[fragments.row(row), fragments.token(token)] = value


def store_fp8_weights(weights: cute.Tensor, fragments: Fragments, shared: SharedMemory) -> None:
    """Two FP8 terms for each weight: all the rounded values, then all the remainders.

    One term alone errs by up to 6%. A thread's tokens i and i + 8 are stored side by side, which is
    the order of `CacheOperands.fp8_values`.
    """
    tokens = shared.config.score_tokens
    pairs = shared.operand("p", tokens, Uint16)
    for row in range(fragments.rows):
        for block in range(fragments.tokens // 2):
            first, second = weights[2 * block, row], weights[2 * block + 1, row]
            rounded = pack_fp8(first, second)
            first_rounded, second_rounded = unpack_fp8(rounded)
            remainder = pack_fp8(first - first_rounded, second - second_rounded)
            for term, value in enumerate((rounded, remainder)):
                sixteen = fragments.warp + 4 * block + term * tokens // 16
                pairs[fragments.row(row), (fragments.quad, sixteen)] = value
