"""A thread's tile of the state, in registers, and one step of the recurrence.

Rows of the state never mix, so a head is split by rows among threads, warps and blocks.
"""

import itertools
import operator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.primitives.numeric import fma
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
    shrink: Values  # the decay minus one
    k: Values
    v: Values
    a: Values
    b: Values


class StateTile(TraceObject):
    def __init__(self, config: WkvConfig, first_block_row: Int32) -> None:
        self.config = config
        lanes, thread = config.row_lanes, cute.arch.thread_idx()[0]
        # Adjacent lanes share their columns, so one read of an input serves both.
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

    def _dots(self, vector: Values) -> Values:
        """This thread's part of each row's dot product."""
        sums = [Float32(0.0)] * self.config.thread_rows
        for (column, value), row in itertools.product(enumerate(vector), range(len(sums))):
            sums[row] = fma(self.values[None, None, row][column], value, sums[row])
        return sums

    def advance(self, step: Step) -> Float32:
        """Update the state, and return y at `reported_row`."""
        lanes = self.config.row_lanes
        mixed = [reduce_lanes(part, operator.add, lanes, step=2) for part in self._dots(step.a)]
        for i, j in itertools.product(range(len(mixed)), range(len(step.r))):
            row = self.values[None, None, i]
            decayed = fma(row[j], step.shrink[j], row[j])
            row[j] = fma(mixed[i], step.b[j], fma(step.v[i], step.k[j], decayed))
        return reduce_scatter(self._dots(step.r), operator.add, lanes, step=2)
