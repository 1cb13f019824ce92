"""The online softmax, in base 2, and the output that it weights."""

import operator
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from cute_kernels.attention.config import CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.fragments import Fragments, make_accumulator
from cute_kernels.attention.shared import SharedMemory, sync_consumers
from cute_kernels.primitives.numeric import exp2, fma, multiply
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_lanes

# Finite, so that a row which has seen nothing never computes inf - inf. Masked logits are -inf.
NOTHING_SEEN = -3.0e38
# A tile's largest weight is 2^7: high in FP8's range, and still inside it when a huge logit's
# rounding turns the 7 into 8.
HEADROOM = 7.0
# A tile this far below the row's peak is no longer scaled up, which bounds the sums.
MAX_LIFT = 32.0


class OnlineSoftmax(TraceObject):
    """Weights are 2^(logit - reference).

    The reference follows each tile's own maximum rather than the running one, so that a long tail
    beside one dominant token keeps its precision in FP8 or fp16.
    """

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.fragments = fragments
        self.exchange = shared.exchange
        self.output = make_accumulator(config.value_width, config.rows)
        self.peak, self.reference, self.total = (
            cute.make_rmem_tensor(fragments.rows, Float32) for _ in range(3)
        )

    def reset(self) -> None:
        self.output.fill(0.0)
        self.total.fill(0.0)
        self.peak.fill(NOTHING_SEEN)
        self.reference.fill(NOTHING_SEEN)

    @cute.jit
    def _publish(self, values: list[Float32]) -> None:
        if self.fragments.quad == 0:
            for row in cutlass.range_constexpr(self.fragments.rows):
                self.exchange[self.fragments.warp, self.fragments.row(row)] = values[row]

    def _over_tokens(self, values: list[Float32], op: Callable[[Any, Any], Any]) -> list[Float32]:
        """Reduce each row's value over the threads that hold its other tokens."""
        self._publish([reduce_lanes(value, op, lanes=8, step=4) for value in values])
        sync_consumers()
        results = []
        for row in range(self.fragments.rows):
            by_warp = cute.make_rmem_tensor(CONSUMER_WARPS, Float32)
            cute.autovec_copy(self.exchange[None, self.fragments.row(row)], by_warp)
            results.append(op(op(by_warp[0], by_warp[1]), op(by_warp[2], by_warp[3])))
        return results

    def absorb(self, logits: cute.Tensor) -> None:
        """Turn a tile's logits into weights in place, and bring the sums to their reference."""
        fragments = self.fragments
        maxima = []
        for row in range(fragments.rows):
            largest = logits[0, row]
            for token in range(1, fragments.tokens):
                largest = cute.arch.fmax(largest, logits[token, row])
            maxima.append(largest)

        for row, largest in enumerate(self._over_tokens(maxima, cute.arch.fmax)):
            self.peak[row] = cute.arch.fmax(self.peak[row], largest)
            reference = cute.arch.fmax(largest, self.peak[row] - MAX_LIFT) - HEADROOM
            self._rebase(row, reference)
            for token in range(fragments.tokens):
                logits[token, row] = exp2(logits[token, row] - reference)
                self.total[row] += logits[token, row]

    def _rebase(self, row: int, reference: Float32) -> None:
        factor = exp2(self.reference[row] - reference)
        self.reference[row] = reference
        self.total[row] = multiply(self.total[row], factor)
        for channel in range(self.fragments.channels):
            self.output[channel, row] = multiply(self.output[channel, row], factor)

    def complete_totals(self) -> None:
        """Until now each thread has summed its own tokens only."""
        totals = [self.total[row] for row in range(self.fragments.rows)]
        for row, total in enumerate(self._over_tokens(totals, operator.add)):
            self.total[row] = total

    def add_partial(self, row: int, reference: Float32, total: Float32, output: Any) -> None:
        self._rebase(row, cute.arch.fmax(self.reference[row], reference))
        weight = exp2(reference - self.reference[row])
        self.total[row] = fma(total, weight, self.total[row])
        for channel in range(self.fragments.channels):
            self.output[channel, row] = fma(output[channel, row], weight, self.output[channel, row])
