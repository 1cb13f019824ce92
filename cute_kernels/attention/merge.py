"""Merging the pieces of a request that was cut.

Each piece leaves its partial result in the workspace, and the last block to arrive adds them up in
piece order, so the bits do not depend on which block that is. No block ever waits for another.
"""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig, partial_floats
from cute_kernels.attention.fragments import make_accumulator
from cute_kernels.attention.schedule import Pieces
from cute_kernels.attention.shared import SharedMemory, sync_consumers
from cute_kernels.attention.softmax import OnlineSoftmax
from cute_kernels.primitives.numeric import divide, divide_up, select
from cute_kernels.primitives.sync import is_last_to_arrive
from cute_kernels.primitives.tensors import aligned
from cute_kernels.primitives.tracing import TraceObject

# One block merges up to MAX_FLAT pieces. More go through a tree, FAN_IN at a node.
MAX_FLAT = 40
FAN_IN = 16
_LOAD_REGISTERS = 96


class Merger(TraceObject):
    def __init__(
        self, config: AttentionConfig, args: Arguments, shared: SharedMemory, state: OnlineSoftmax
    ) -> None:
        self.config = config
        self.args = args
        self.flag = shared.flag
        self.state = state
        self.fragments = state.fragments
        registers = cute.size(state.output) + 2 * self.fragments.rows
        self.pieces_in_flight = max(1, (_LOAD_REGISTERS + 12 - registers) // registers)

    def _slot(self, pieces: Pieces, piece: Int32) -> Int32:
        row_tile, head, _ = cute.arch.block_idx()
        row_tiles, heads, _ = cute.arch.grid_dim()
        slot = select(piece == 0, pieces.first_slot, pieces.slot_base + piece)
        return (slot * heads + head) * row_tiles + row_tile

    def _partial(self, slot: Int32) -> tuple[cute.Tensor, cute.Tensor]:
        """This thread's part of a slot: its outputs, and its rows' (reference, total)."""
        rows, width = self.config.rows, self.config.value_width
        start = self.args.partials + Int64(slot) * partial_floats(rows, width)
        vectors = rows * width // (4 * CONSUMER_THREADS)
        outputs = cute.make_tensor(
            aligned(start + 4 * self.fragments.thread, 16),
            cute.make_layout((4, vectors), stride=(1, 4 * CONSUMER_THREADS)),
        )
        statistics = cute.make_tensor(
            aligned(start + rows * width + 4 * self.fragments.quad_lane, 16),
            cute.make_layout((2, (2, rows // 8)), stride=(1, (2, 16))),
        )
        return outputs, statistics

    @cute.jit
    def _write(self, slot: Int32) -> None:
        outputs, statistics = self._partial(slot)
        cute.autovec_copy(cute.make_tensor(self.state.output.iterator, outputs.shape), outputs)
        if self.fragments.thread < 4:
            for row in cutlass.range_constexpr(self.fragments.rows):
                statistics[0, row] = self.state.reference[row]
                statistics[1, row] = self.state.total[row]

    def _read(self, slot: Int32) -> tuple[cute.Tensor, cute.Tensor]:
        outputs, statistics = self._partial(slot)
        output = make_accumulator(self.config.value_width, self.config.rows)
        row_statistics = cute.make_rmem_tensor(statistics.shape, Float32)
        cute.autovec_copy(statistics, row_statistics)
        cute.autovec_copy(outputs, cute.make_tensor(output.iterator, outputs.shape))
        return output, row_statistics

    def _add_some(
        self, pieces: Pieces, leader: Int32, step: Int32, at: Int32, count: Int32
    ) -> None:
        children = [at + ahead for ahead in range(self.pieces_in_flight)]
        loaded = [
            self._read(self._slot(pieces, leader + cutlass.min(child, count - 1) * step))
            for child in children
        ]
        for child, (output, statistics) in zip(children, loaded, strict=True):
            for row in range(self.fragments.rows):
                reference = select(child < count, statistics[0, row], -math.inf)
                self.state.add_partial(row, reference, statistics[1, row], output)

    @cute.jit
    def _is_last(self, slot: Int32, expected: Int32) -> Boolean:
        sync_consumers()
        if self.fragments.thread == 0:
            self.flag[0] = Int32(is_last_to_arrive(self.args.counters + slot, expected))
        sync_consumers()
        return self.flag[0] != 0

    @cute.jit
    def merge(self, pieces: Pieces) -> Boolean:
        """True in the one block whose softmax state then covers the whole request."""
        node, nodes, step = pieces.mine, pieces.total, Int32(1)
        responsible = Boolean(True)
        while responsible & (nodes > 1):
            is_root = nodes <= MAX_FLAT
            parent = select(is_root, Int32(0), divide(node, FAN_IN))
            count = select(is_root, nodes, cutlass.min(nodes - parent * FAN_IN, FAN_IN))
            leader = parent * FAN_IN * step
            if count > 1:
                self._write(self._slot(pieces, node * step))
                # No other level of the tree has this piece as a second child.
                responsible = self._is_last(self._slot(pieces, leader + step), count)
                if responsible:
                    self.state.reset()
                    for at in cutlass.range(0, count, self.pieces_in_flight, unroll=1):
                        self._add_some(pieces, leader, step, at, count)
            node, step = parent, step * FAN_IN
            nodes = select(is_root, Int32(1), divide_up(nodes, FAN_IN))
        return responsible
