"""Merging the pieces of a request that was cut.

Each piece leaves its partial result in the workspace, and the last block to arrive adds them up in
piece order, so the bits do not depend on which block that is. No block ever waits for another.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint8, Uint32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, MAX_MERGED_PIECES, AttentionConfig
from cute_kernels.attention.fragments import Fragments, flat, make_accumulator
from cute_kernels.attention.roles import kv_head, row_tile, sync_consumers
from cute_kernels.attention.schedule import Pieces
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.softmax import OnlineSoftmax
from cute_kernels.primitives.numeric import (
    DTYPES,
    NOTHING_SEEN,
    divide,
    divide_up,
    exp2,
    fma,
    reciprocal_or_zero,
    select,
    unsigned,
)
from cute_kernels.primitives.sync import is_last_to_arrive
from cute_kernels.primitives.tensors import aligned
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import copy_if
from cute_kernels.primitives.warp import reduce_lanes

FAN_IN = 16  # below the root of a merge tree
_PIECES_PER_BRANCH = 4


def _register_budget(config: AttentionConfig) -> int:
    """The most that a merge can hold without a spill, on any architecture."""
    if config.groups > 2 or config.kernel != "hopper":
        return 52
    if config.latent and config.groups * config.blocks_per_sm == 1:
        return 176
    return 112 if config.rows == 8 else 80


class Children(NamedTuple):
    """The pieces that one merge adds up: `count` of them from `leader` on, `step` apart."""

    pieces: Pieces
    leader: Int32
    step: Int32
    count: Int32  # type: ignore[assignment]


class Merger(TraceObject):
    def __init__(
        self, config: AttentionConfig, args: Arguments, shared: SharedMemory, state: OnlineSoftmax
    ) -> None:
        self.config, self.args, self.shared, self.state = config, args, shared, state
        self.fragments = Fragments(config)
        self.dtype = DTYPES[config.partial_dtype]
        elements = cute.size(state.output)
        words = elements * self.dtype.width // 32
        self.vector = min(4, words & -words)
        self.shape = (self.vector, words // self.vector)
        # A merge is a chain of round trips to the L2, so as many pieces as fit are read at once.
        spare_registers = _register_budget(config) - elements - config.rows
        in_flight = max(1, min(24, spare_registers // words))
        self.branch = min(in_flight, _PIECES_PER_BRANCH)  # which divides MAX_MERGED_PIECES
        self.in_flight = in_flight // self.branch * self.branch

    def _slot(self, pieces: Pieces, piece: Int32, may_be_first: bool = True) -> Int32:
        row_tiles, heads = self.args.settings.row_tiles, self.args.k_cache.shape[2]
        slot = pieces.slot(piece) if may_be_first else pieces.slot_base + piece
        return (slot * heads + kv_head(self.config)) * row_tiles + row_tile(self.config)

    def _part(self, slot: Int32, offset: Int32, dtype: Any, alignment: int) -> cute.Pointer:
        start = self.args.partials + Int64(unsigned(slot)) * self.config.partial_bytes + offset
        return cute.recast_ptr(aligned(start, alignment), dtype=dtype)

    def _statistics(self, slot: Int32, row: Int32) -> cute.Tensor:
        """A row's (reference, total)."""
        return cute.make_tensor(self._part(slot, 8 * row, Float32, 8), cute.make_layout(2))

    def _outputs(self, slot: Int32, beyond: Int64 | int = 0) -> cute.Tensor:
        """This thread's normalised outputs as 32-bit words, in the order of its registers."""
        offset = 8 * self.config.rows + 4 * self.vector * self.fragments.thread
        start = self._part(slot, offset, Uint8, 1) + beyond
        return cute.make_tensor(
            cute.recast_ptr(aligned(start, 4 * self.vector), dtype=Uint32),
            cute.make_layout(self.shape, stride=(1, self.vector * CONSUMER_THREADS)),
        )

    @cute.jit
    def _write(self, slot: Int32) -> None:
        state, rows = self.state, self.fragments.rows
        means = make_accumulator(self.config.value_width, self.config.rows)
        for row in cutlass.range_constexpr(rows):
            sums = state.output[None, row].load()
            means[None, row].store(sums * reciprocal_or_zero(state.total[row]))
        stored = cute.make_rmem_tensor(self.shape, Uint32)
        cute.recast_tensor(flat(stored), self.dtype).store(flat(means).load().to(self.dtype))
        cute.autovec_copy(stored, self._outputs(slot))
        if self.fragments.thread < 4:
            for row in cutlass.range_constexpr(rows):
                statistics = self._statistics(slot, self.fragments.row(row))
                statistics[0], statistics[1] = state.reference[row], state.total[row]

    @cute.jit
    def _weigh(self, children: Children) -> None:
        """Put each piece's weight for each row in shared memory, and set the state's reference."""
        shared, lanes = self.shared, CONSUMER_THREADS // self.config.rows
        row, lane = divide(self.fragments.thread, lanes), self.fragments.thread & (lanes - 1)
        statistics = cute.make_rmem_tensor((2, MAX_MERGED_PIECES // lanes), Float32)
        largest = Float32(NOTHING_SEEN)
        for turn in cutlass.range_constexpr(statistics.shape[1]):
            statistics[0, turn], statistics[1, turn] = Float32(NOTHING_SEEN), Float32(0.0)
            if lane + turn * lanes < children.count:
                piece = children.leader + (lane + turn * lanes) * children.step
                source = self._statistics(self._slot(children.pieces, piece, turn == 0), row)
                cute.autovec_copy(source, statistics[None, turn])
        for turn in cutlass.range_constexpr(statistics.shape[1]):
            largest = cute.arch.fmax(largest, statistics[0, turn])
        largest = reduce_lanes(largest, cute.arch.fmax, lanes)
        for turn in cutlass.range_constexpr(statistics.shape[1]):
            weight = statistics[1, turn] * exp2(statistics[0, turn] - largest)
            shared.piece_weights[row, lane + turn * lanes] = weight
        if lane == 0:
            shared.exchange[0, row] = largest
        sync_consumers(self.config)
        for index in cutlass.range_constexpr(self.fragments.rows):
            self.state.reference[index] = shared.exchange[0, self.fragments.row(index)]

    @cute.jit
    def _add_from(self, children: Children, first: Int32) -> None:
        """Past the last child, outputs and weights are zero."""
        loaded = [cute.make_rmem_tensor(self.shape, Uint32) for _ in range(self.in_flight)]
        piece = children.leader + first * children.step
        slot = self._slot(children.pieces, piece, may_be_first=False)
        stride = Int64(self._slot(children.pieces, piece + children.step, False) - slot)
        for index in cutlass.range_constexpr(self.in_flight):
            if cutlass.const_expr(index == 0):
                source = self._outputs(self._slot(children.pieces, piece))
            else:
                source = self._outputs(slot, stride * (index * self.config.partial_bytes))
            loaded[index].fill(0)
            copy_if(first + index < children.count, source, loaded[index])
        if first == 0:  # while the loads are on their way
            self._weigh(children)
        for branch in cutlass.range_constexpr(0, self.in_flight, self.branch):
            if first + branch < children.count:
                for index in cutlass.range_constexpr(branch, branch + self.branch):
                    self._add(first + index, loaded[index])

    def _add(self, child: Int32, stored: cute.Tensor) -> None:
        sums = self.state.output
        means = cute.make_tensor(cute.recast_ptr(stored.iterator, dtype=self.dtype), sums.layout)
        for row in range(self.fragments.rows):
            weight = self.shared.piece_weights[self.fragments.row(row), child]
            self.state.total[row] += weight
            for channel in range(cute.size(sums, mode=[0])):
                sums[channel, row] = fma(
                    means[channel, row].to(Float32), weight, sums[channel, row]
                )

    @cute.jit
    def _is_last(self, slot: Int32, expected: Int32) -> Boolean:
        flag = self.shared.flag
        sync_consumers(self.config)
        if self.fragments.thread == 0:
            flag[0] = Int32(is_last_to_arrive(self.args.counters + slot, expected))
        sync_consumers(self.config)
        return flag[0] != 0

    @cute.jit
    def merge(self, pieces: Pieces) -> Boolean:
        """True in the one block whose softmax state then covers the whole request."""
        pieces = Pieces(*map(cute.arch.make_warp_uniform, pieces))  # which saves registers
        node, nodes, step = pieces.mine, pieces.total, Int32(1)
        responsible = Boolean(True)
        while responsible & (nodes > 1):
            is_root = nodes <= MAX_MERGED_PIECES
            parent = select(is_root, Int32(0), divide(node, FAN_IN))
            count = select(is_root, nodes, cutlass.min(nodes - parent * FAN_IN, FAN_IN))
            leader = parent * FAN_IN * step
            if count > 1:
                self._write(self._slot(pieces, node * step))
                # No other level of the tree has this piece as a second child.
                responsible = self._is_last(self._slot(pieces, leader + step), count)
                children = Children(pieces, leader, step, count)
                self.state.reset()
                for first in cutlass.range(
                    0, select(responsible, count, 0), self.in_flight, unroll=1
                ):
                    self._add_from(children, first)
            node, step = parent, step * FAN_IN
            nodes = select(is_root, Int32(1), divide_up(nodes, FAN_IN))
        return responsible
