"""A thread's tile of the state, in registers, and one step of the recurrence.

Rows of the state never mix, so a head is split by rows among threads, warps and blocks.
"""

import functools
import math
import operator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.primitives.numeric import LOG2_E, exp2, fma
from cute_kernels.primitives.sync import prefetch_to_l2
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_lanes, reduce_scatter
from cute_kernels.wkv.config import HEAD_SIZE, WkvConfig

VECTOR = 4
Values = list[Float32]


class Step(NamedTuple):
    """One token's inputs: `v` at this thread's rows, the others at its columns."""

    r: Values
    shrink: Values
    k: Values
    v: Values
    a: Values
    b: Values


def shrink(w: Float32) -> Float32:
    """The decay minus one. A decay near 1 would lose too much to rounding over a long sequence."""
    x = -math.exp(-0.5) * cute.arch.rcp_approx(1.0 + exp2(w * -LOG2_E))
    series = Float32(1.0 / math.factorial(8))
    for power in range(7, 0, -1):
        series = fma(series, x, 1.0 / math.factorial(power))
    return series * x


class StateTile(TraceObject):
    def __init__(self, config: WkvConfig, first_block_row: Int32) -> None:
        self.config = config
        lanes, thread = config.row_lanes, cute.arch.thread_idx()[0]
        # Adjacent lanes share their columns, which lets shared memory serve both with one read.
        threads = (2, lanes, 16 * config.warps // lanes)
        self.column_lane = cute.make_layout(threads, stride=(0, 1, 0))(thread)
        by_row = (config.thread_rows, 0, 2 * config.thread_rows)
        self.first_row = first_block_row + cute.make_layout(threads, stride=by_row)(thread)
        self.columns = [self.column_lane * VECTOR + c for c in range(0, HEAD_SIZE, lanes * VECTOR)]
        self.values = cute.make_rmem_tensor(
            (VECTOR, len(self.columns), config.thread_rows), Float32
        )
        # Of the lanes that share its rows, each of the first few reports one.
        self.reports = self.column_lane < config.thread_rows
        self.reported_row = self.first_row + self.column_lane

    def _vectors(self, state: cute.Tensor) -> list[tuple[cute.Tensor, cute.Tensor]]:
        return [
            (
                vector_at(state, (self.first_row + row, column), VECTOR),
                self.values[None, index, row],
            )
            for row in range(self.config.thread_rows)
            for index, column in enumerate(self.columns)
        ]

    def prefetch(self, state: cute.Tensor) -> None:
        for memory, _ in self._vectors(state):
            prefetch_to_l2(memory.iterator)

    def load(self, state: cute.Tensor) -> None:
        for memory, registers in self._vectors(state):
            cute.autovec_copy(memory, registers)

    def store(self, state: cute.Tensor) -> None:
        for memory, registers in self._vectors(state):
            cute.autovec_copy(registers, memory)

    def _dot(self, row: int, vector: Values) -> Float32:
        """Two chains where few rows leave the FMA's latency exposed."""
        chains = 1 if self.config.thread_rows > 2 else 2
        sums = [Float32(0.0)] * chains
        for column, value in enumerate(vector):
            element = self.values[None, None, row][column]
            sums[column % chains] = fma(element, value, sums[column % chains])
        return functools.reduce(operator.add, sums)

    def advance(self, step: Step) -> Float32:
        """Update the state, and return y at `reported_row`."""
        lanes, rows = self.config.row_lanes, range(self.config.thread_rows)
        mixed = [reduce_lanes(self._dot(row, step.a), operator.add, lanes, step=2) for row in rows]
        for column in range(len(step.r)):
            for row in rows:
                elements = self.values[None, None, row]
                kept = fma(elements[column], step.shrink[column], elements[column])
                elements[column] = fma(
                    mixed[row], step.b[column], fma(step.v[row], step.k[column], kept)
                )
        return reduce_scatter([self._dot(row, step.r) for row in rows], operator.add, lanes, step=2)
