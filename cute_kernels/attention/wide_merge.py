"""The launch that merges the wide MLA kernel's partials.

A wide partial is 64 KB, and one SM would take longer to merge a long request's pieces than the
whole GPU took to compute them. So a second launch spreads each merge over many blocks.
"""

import functools
import operator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.schedule import Cuts, Pieces
from cute_kernels.attention.tally import Tally
from cute_kernels.attention.wide_output import WideRow
from cute_kernels.primitives.numeric import (
    NOTHING_SEEN,
    exp2,
    fma,
    multiply,
    reciprocal_or_zero,
    select,
)
from cute_kernels.primitives.tensors import read_scale
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run, Stored
from cute_kernels.primitives.warp import inclusive_sum, reduce_lanes, sum_lanes, warp_index

_WARPS, _VECTOR = 8, 8
MERGE_THREADS = 32 * _WARPS
ROW_PARTS = 2  # each is one vector for every lane of a warp
_FEW_PIECES = 6
_QUAD_LOADS = 9  # eight quads then read all of an H100's 66 pieces at once


class WideMerger(TraceObject):
    """A block merges one part of one row, of every request that was cut.

    Each warp takes its own requests while they have few pieces. All take part in a long one: a warp
    then has an eighth of the channels, and its eight quads share out the pieces.
    """

    def __init__(self, config: AttentionConfig, args: Arguments) -> None:
        self.config, self.batch = config, args.seq_lens.shape[0]
        scratch = cute.make_tensor(cute.arch.get_dyn_smem(Int32), _WARPS)
        self.tally = Tally(config, args, scratch, _WARPS)
        self.cuts = Cuts(self.tally)
        head, self.part, query = cute.arch.block_idx()
        self.row = WideRow(config, args, query, head)
        self.scale = read_scale(args.v_scale)

    @cute.jit
    def run(self) -> None:
        before, lane, warp = Int32(0), cute.arch.lane_idx(), warp_index()
        for first in cutlass.range(0, self.batch, 32, unroll=1):
            units = self.tally.by_lane(first, self.batch)
            ends = before + inclusive_sum(units)
            before += sum_lanes(units)
            units = cutlass.max(units - self.tally.gap(), 1)
            bases = ends - units
            count = self.cuts.pieces(bases, units, bases).total
            is_mine = count > select(lane & (_WARPS - 1) == warp, Int32(1), _FEW_PIECES)
            waiting = Int32(cute.arch.vote_ballot_sync(is_mine))
            while waiting != 0:
                index = Int32(cute.arch.popc((waiting & -waiting) - 1))
                waiting &= waiting - 1
                base = cute.arch.shuffle_sync(bases, index)
                pieces = self.cuts.pieces(base, cute.arch.shuffle_sync(units, index), base)
                if pieces.total > _FEW_PIECES:
                    self._merge(first + index, pieces, 4 * warp + (lane & 3), _WARPS, _QUAD_LOADS)
                else:
                    self._merge(first + index, pieces, lane, 1, _FEW_PIECES // 2)

    @cute.jit
    def _merge(
        self,
        request: Int32,
        pieces: Pieces,
        vector: Int32,
        teams: cutlass.Constexpr,
        in_flight: cutlass.Constexpr,
    ) -> None:
        channel = (32 * self.part + vector) * _VECTOR
        team = (cute.arch.lane_idx() >> 2) & (teams - 1)
        reference, sums = Float32(NOTHING_SEEN), cute.make_rmem_tensor(_VECTOR + 1, Float32)
        sums.fill(0.0)
        for first in cutlass.range(0, pieces.total, teams * in_flight, unroll=1):
            numbers = [first + team + turn * teams for turn in range(in_flight)]
            reference = self._add(pieces, numbers, channel, teams, reference, sums)
        *values, total = [reduce_lanes(sums[i], operator.add, teams, 4) for i in range(_VECTOR + 1)]
        factor = self.scale * reciprocal_or_zero(total)
        if team == 0:
            run = Run(self.row.out(request), channel, _VECTOR, _VECTOR)
            run.store([multiply(value, factor) for value in values])
            if channel == 0:
                self.row.write_lse(request, reference, total)

    def _read(self, pieces: Pieces, piece: Int32, channel: Int32) -> tuple[cute.Tensor, Stored]:
        """Past the last piece it reads that one again, with a total of zero."""
        slot = pieces.slot(cutlass.min(piece, pieces.total - 1))
        statistics = cute.make_rmem_tensor(2, Float32)
        cute.autovec_copy(self.row.statistics(slot), statistics)
        statistics[1] = select(piece < pieces.total, statistics[1], 0.0)
        return statistics, Run(self.row.mean(slot), channel, _VECTOR, _VECTOR).load()

    def _add(
        self,
        pieces: Pieces,
        numbers: list[Int32],
        channel: Int32,
        teams: int,
        old_reference: Float32,
        sums: cute.Tensor,
    ) -> Float32:
        """`sums` ends with the total of the weights. Returns their new reference."""
        loaded = [self._read(pieces, piece, channel) for piece in numbers]
        references = [statistics[0] for statistics, _ in loaded]
        largest = functools.reduce(cute.arch.fmax, references, old_reference)
        reference = reduce_lanes(largest, cute.arch.fmax, teams, 4)
        sums.store(sums.load() * exp2(old_reference - reference))
        for statistics, mean in loaded:
            weight = multiply(statistics[1], exp2(statistics[0] - reference))
            for index, value in enumerate([*mean.widened(), Float32(1.0)]):
                sums[index] = fma(value, weight, sums[index])
        return reference
