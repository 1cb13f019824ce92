"""The online softmax, in base 2, and the output that it weights."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Float32

from cute_kernels.attention.config import CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.fragments import Fragments, make_accumulator
from cute_kernels.attention.roles import sync_consumers
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import LOG2_E, NOTHING_SEEN, exp2, fma, multiply
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_scatter

# A tile's largest weight is 2^7: high in FP8's range, and still inside it when a huge logit's
# rounding turns the 7 into 8.
HEADROOM = 7.0
# A tile this far below the row's peak is no longer scaled up, which bounds the sums.
MAX_LIFT = 32.0


def tile_reference(peak: Float32, largest: Float32) -> tuple[Float32, Float32]:
    """A row's new peak and reference, given the largest logit in a tile."""
    peak = cute.arch.fmax(peak, largest)
    return peak, cute.arch.fmax(largest, peak - MAX_LIFT) - HEADROOM


def log_sum_exp(reference: Float32, total: Float32) -> Float32:
    return (reference + cute.math.log2(total, fastmath=True)) * (1 / LOG2_E)


def rescale(output: cute.Tensor, factors: list[Float32]) -> None:
    for row, factor in enumerate(factors):
        for channel in range(cute.size(output, mode=[0])):
            output[channel, row] = multiply(output[channel, row], factor)


class OnlineSoftmax(TraceObject):
    """Weights are 2^(logit - reference).

    The reference follows each tile's own maximum rather than the running one, so that a long tail
    beside one dominant token keeps its precision in FP8 or fp16. The eight lanes that hold the same
    rows share out the bookkeeping: each owns one of those rows.
    """

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments = config, fragments
        own_row = fragments.row(fragments.quad & (fragments.rows - 1))
        self.own_exchange = shared.exchange[None, own_row]
        self.output = make_accumulator(config.value_width, config.rows)
        self.reference, self.total = (
            cute.make_rmem_tensor(fragments.rows, Float32) for _ in range(2)
        )
        self.own_peak, self.own_reference = (cute.make_rmem_tensor(1, Float32) for _ in range(2))

    def reset(self) -> None:
        self.output.fill(0.0)
        self.total.fill(0.0)
        self.own_peak.fill(NOTHING_SEEN)
        self.own_reference.fill(NOTHING_SEEN)

    @cute.jit
    def _publish(self, value: Float32) -> None:
        if self.fragments.quad < self.fragments.rows:
            self.own_exchange[self.fragments.warp] = value

    def _reduce_own_row(self, values: list[Float32], op: Callable[[Any, Any], Any]) -> Float32:
        """Given a value for each of this thread's rows, reduce the owned one over all tokens."""
        self._publish(reduce_scatter(values, op, lanes=8, step=4))
        sync_consumers(self.config)
        by_warp = cute.make_rmem_tensor(CONSUMER_WARPS, Float32)
        cute.autovec_copy(self.own_exchange, by_warp)
        return op(op(by_warp[0], by_warp[1]), op(by_warp[2], by_warp[3]))

    def _from_owner(self, value: Float32, row: int) -> Float32:
        return cute.arch.shuffle_sync(value, 4 * row + self.fragments.quad_lane)

    def absorb(self, logits: cute.Tensor) -> list[Float32]:
        """Turn a tile's logits into weights in place. Returns each row's factor for `output`."""
        fragments = self.fragments
        maxima = [
            functools.reduce(cute.arch.fmax, [logits[i, row] for i in range(fragments.tokens)])
            for row in range(fragments.rows)
        ]
        largest = self._reduce_own_row(maxima, cute.arch.fmax)
        self.own_peak[0], own_reference = tile_reference(self.own_peak[0], largest)
        own_factor = exp2(self.own_reference[0] - own_reference)
        self.own_reference[0] = own_reference

        factors = []
        for row in range(fragments.rows):
            reference, factor = (self._from_owner(x, row) for x in (own_reference, own_factor))
            for token in range(fragments.tokens):
                logits[token, row] = exp2(logits[token, row] - reference)
            added = functools.reduce(
                operator.add, [logits[i, row] for i in range(fragments.tokens)]
            )
            self.total[row] = fma(self.total[row], factor, added)
            factors.append(factor)
        return factors

    def finish(self) -> None:
        """Give every thread the `reference` and the whole `total` of each of its rows."""
        rows = range(self.fragments.rows)
        own_total = self._reduce_own_row([self.total[row] for row in rows], operator.add)
        for row in rows:
            self.total[row] = self._from_owner(own_total, row)
            self.reference[row] = self._from_owner(self.own_reference[0], row)
