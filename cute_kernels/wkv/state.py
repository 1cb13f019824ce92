"""A thread's tile of the state, in registers, and one step of the recurrence.

Rows of the state never mix, so a head is split by rows among threads, warps and blocks.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.primitives.numeric import fma
from cute_kernels.primitives.sync import prefetch_to_l2
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_scatter
from cute_kernels.wkv.config import HEAD_SIZE, WkvConfig

VECTOR = 4
_INDEPENDENT_FMAS = 8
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

    def _dots(self, vector: Values) -> Values:
        """Each row's partial dot product, in enough chains to hide the FMA's latency."""
        rows = self.config.thread_rows
        chains = max(1, _INDEPENDENT_FMAS // 2 // rows)
        sums = [[Float32(0.0)] * chains for _ in range(rows)]
        for (column, value), row in itertools.product(enumerate(vector), range(rows)):
            element = self.values[None, None, row][column]
            sums[row][column % chains] = fma(element, value, sums[row][column % chains])
        return [functools.reduce(operator.add, row) for row in sums]

    def advance(self, step: Step) -> Float32:
        """Update the state, and return y at `reported_row`.

        ptxas keeps this order when registers are short, so neighbouring FMAs are independent, and
        the terms that do not need the shuffles' result run while those are in flight.
        """
        lanes, rows = self.config.row_lanes, range(self.config.thread_rows)
        state = [self.values[None, None, row] for row in rows]
        columns, group = range(len(step.r)), max(1, _INDEPENDENT_FMAS // len(rows))
        groups = [columns[first : first + group] for first in columns[::group]]
        levels = lanes.bit_length() - 1
        mixed = self._dots(step.a)
        for level in range(levels):
            others = [cute.arch.shuffle_sync_bfly(value, 2 << level) for value in mixed]
            for some in groups[level::levels]:
                for j, i in itertools.product(some, rows):
                    state[i][j] = fma(state[i][j], step.shrink[j], state[i][j])
                for j, i in itertools.product(some, rows):
                    state[i][j] = fma(step.v[i], step.k[j], state[i][j])
            mixed = list(map(operator.add, mixed, others))
        for j, i in itertools.product(columns, rows):
            state[i][j] = fma(mixed[i], step.b[j], state[i][j])
        return reduce_scatter(self._dots(step.r), operator.add, lanes, step=2)
