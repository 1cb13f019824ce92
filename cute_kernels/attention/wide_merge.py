"""The launch that merges the wide MLA kernel's partials.

A wide partial is 128 KB, and one SM would take longer to merge a long request's pieces than the
whole GPU took to compute them. So a second launch spreads each merge over many blocks.
"""

import operator

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.schedule import Cuts, Pieces
from cute_kernels.attention.wide_output import CHUNK_COLUMNS, WideOutput, empty_result
from cute_kernels.primitives.numeric import exp2, fma, multiply
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import copy_if
from cute_kernels.primitives.warp import inclusive_sum, reduce_lanes, sum_lanes

MERGE_LANES = 4  # requests that are merged side by side, all in one wave
_ROW_LANES = 16  # lanes that share their rows. Each weighs one of the pieces in flight.


class WideMerger(TraceObject):
    """The grid is (row tile, part of the tile, lane). A lane takes every few requests."""

    def __init__(self, config: AttentionConfig, args: Arguments) -> None:
        self.batch = args.seq_lens.shape[0]
        self.cuts = Cuts(config, args)
        _, part, self.lane = cute.arch.block_idx()
        # A thread takes one chunk of one accumulating thread. Four quads write 64 adjacent bytes.
        shape = ((4, 4, 8), (config.value_width // (4 * CHUNK_COLUMNS), 4))
        source, self.chunk = (
            cute.make_layout(shape, stride=stride)((cute.arch.thread_idx()[0], part))
            for stride in (((1, 0, 4), (0, 32)), ((0, 1, 0), (4, 0)))
        )
        self.results = WideOutput(config, args, source)

    @cute.jit
    def run(self) -> None:
        before = Int32(0)
        for first in cutlass.range(0, self.batch, 32, unroll=1):
            units = self.cuts.units_by_lane(first)
            bases = before + inclusive_sum(units) - units
            before += sum_lanes(units)
            is_cut = self.cuts.pieces(bases, cutlass.max(units, 1), bases).total > 1
            cut_requests = cute.arch.vote_ballot_sync(is_cut)
            for index in cutlass.range(self.lane, 32, cute.arch.grid_dim()[2], unroll=1):
                if (cut_requests >> index) & 1 != 0:
                    base = cute.arch.shuffle_sync(bases, index)
                    pieces = self.cuts.pieces(base, cute.arch.shuffle_sync(units, index), base)
                    self._merge(first + index, pieces)

    @cute.jit
    def _merge(self, request: Int32, pieces: Pieces) -> None:
        statistics, output = empty_result(CHUNK_COLUMNS)
        for first in cutlass.range(0, pieces.total, _ROW_LANES, unroll=1):
            self._add_from(pieces, first, statistics, output)
        self.results.write(request, self.chunk, statistics, output)

    def _read_statistics(self, pieces: Pieces, piece: Int32) -> cute.Tensor:
        statistics, _ = empty_result(CHUNK_COLUMNS)
        stored, _ = self.results.partial(pieces.slot(piece), self.chunk, 1)
        copy_if(piece < pieces.total, stored, statistics)
        return statistics

    def _read_output(self, pieces: Pieces, piece: Int32) -> cute.Tensor:
        _, output = empty_result(CHUNK_COLUMNS)
        _, stored = self.results.partial(pieces.slot(piece), self.chunk, 1)
        copy_if(piece < pieces.total, stored[None, 0], cute.make_tensor(output.iterator, 4))
        return output

    def _add_from(
        self, pieces: Pieces, first: Int32, statistics: cute.Tensor, output: cute.Tensor
    ) -> None:
        lane = cute.arch.lane_idx()
        own = self._read_statistics(pieces, first + (lane & (_ROW_LANES - 1)))
        loaded = [self._read_output(pieces, first + ahead) for ahead in range(_ROW_LANES)]
        for row in range(2):
            largest = reduce_lanes(own[0, row], cute.arch.fmax, _ROW_LANES)
            reference = cute.arch.fmax(statistics[0, row], largest)
            kept, own_weight = (exp2(x[0, row] - reference) for x in (statistics, own))
            added = reduce_lanes(multiply(own[1, row], own_weight), operator.add, _ROW_LANES)
            statistics[0, row], statistics[1, row] = reference, fma(statistics[1, row], kept, added)
            sums = [multiply(output[column, row], kept) for column in range(2)]
            for index, piece in enumerate(loaded):
                weight = cute.arch.shuffle_sync(own_weight, (lane & _ROW_LANES) + index)
                sums = [fma(piece[column, row], weight, sums[column]) for column in range(2)]
            output[0, row], output[1, row] = sums
