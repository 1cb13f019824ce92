"""Results of the wide MLA kernel: its fragments, its partials, and the kernel that merges them.

A wide partial is 128 KB, and one SM would take longer to merge a long request's pieces than the
whole GPU took to compute them. So a second launch spreads each merge over many blocks.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.roles import consumer_thread
from cute_kernels.attention.schedule import Cuts, Pieces
from cute_kernels.attention.softmax import NOTHING_SEEN, log_sum_exp
from cute_kernels.primitives.numeric import divide, exp2, fma, reciprocal_or_zero
from cute_kernels.primitives.tensors import aligned, is_given, read_scale, vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import inclusive_sum, sum_lanes

# One MMA's accumulator is made of chunks: four registers, for two rows by two of eight columns.
CHUNK_COLUMNS = 8
MERGE_LANES = 6  # requests that are merged side by side
_PIECES_IN_FLIGHT = 8


def make_wide_accumulator(columns: int) -> cute.Tensor:
    """This thread's part of a (64 rows, columns) product, as (column, row)."""
    layout = cute.make_layout(((2, columns // CHUNK_COLUMNS), 2), stride=((1, 4), 2))
    return cute.make_rmem_tensor(layout, Float32)


def empty_result(columns: int) -> tuple[cute.Tensor, cute.Tensor]:
    """The statistics and the output of rows that have seen nothing."""
    statistics, output = cute.make_rmem_tensor((2, 2), Float32), make_wide_accumulator(columns)
    statistics[0, None].fill(NOTHING_SEEN)
    statistics[1, None].fill(0.0)
    output.fill(0.0)
    return statistics, output


class WideFragments(TraceObject):
    """As `Fragments`, for products that have the query rows along M."""

    rows = 2

    def __init__(self, config: AttentionConfig) -> None:
        self.thread = consumer_thread()
        self.quad_lane = self.thread & 3
        self.tokens = config.tile_tokens // 4

    def row(self, index: int) -> Int32:
        layout = cute.make_layout(((4, 8, CONSUMER_WARPS), 2), stride=((0, 1, 16), 8))
        return layout((self.thread, index))

    def token(self, index: int) -> Int32:
        layout = cute.make_layout((4, (2, self.tokens // 2)), stride=(2, (1, CHUNK_COLUMNS)))
        return layout((self.quad_lane, index))


class WideOutput(TraceObject):
    """`statistics` is (reference or total, row), and `output` an unnormalised accumulator."""

    def __init__(self, config: AttentionConfig, args: Arguments) -> None:
        self.config, self.args = config, args
        self.fragments = WideFragments(config)
        self.row_tile = cute.arch.block_idx()[0]
        self.scale = read_scale(args.v_scale)

    def partial(self, slot: Int32, chunk: Int32, chunks: int) -> tuple[cute.Tensor, cute.Tensor]:
        """This thread's statistics in a slot, and its (register, chunk) outputs from `chunk` on."""
        config, thread = self.config, self.fragments.thread
        offset = Int64(slot * self.args.settings.row_tiles + self.row_tile) * config.partial_bytes
        start = cute.recast_ptr(aligned(self.args.partials + offset, 16), dtype=Float32)
        outputs = start + 2 * config.rows + 4 * (chunk * CONSUMER_THREADS + thread)
        layout = cute.make_layout((4, chunks), stride=(1, 4 * CONSUMER_THREADS))
        statistics = cute.make_tensor(aligned(start + (thread & ~3), 16), cute.make_layout((2, 2)))
        return statistics, cute.make_tensor(aligned(outputs, 16), layout)

    @cute.jit
    def write_partial(
        self, slot: Int32, chunk: Int32, statistics: cute.Tensor, output: cute.Tensor
    ) -> None:
        statistics_target, target = self.partial(slot, chunk, output.shape[0][1])
        cute.autovec_copy(cute.make_tensor(output.iterator, target.shape), target)
        if (chunk == 0) & (self.fragments.quad_lane == 0):
            cute.autovec_copy(statistics, statistics_target)

    @cute.jit
    def write(
        self, request: Int32, chunk: Int32, statistics: cute.Tensor, output: cute.Tensor
    ) -> None:
        args, lse, quad_lane = self.args, self.args.lse, self.fragments.quad_lane
        for row in cutlass.range_constexpr(2):
            flat_row = self.row_tile * self.config.rows + self.fragments.row(row)
            query = divide(flat_row, args.settings.group)
            at = (request, query, flat_row - query * args.settings.group)
            factor = self.scale * reciprocal_or_zero(statistics[1, row])
            if query < args.settings.queries:
                for index in cutlass.range_constexpr(output.shape[0][1]):
                    channel = (chunk + index) * CHUNK_COLUMNS + 2 * quad_lane
                    pair = output[(None, index), row].load() * factor
                    vector_at(args.out, (*at, channel), 2).store(pair.to(args.out.element_type))
                if is_given(lse) & (chunk == 0) & (quad_lane == 0):
                    lse[at] = log_sum_exp(statistics[0, row], statistics[1, row])


class WideMerger(TraceObject):
    """The grid is (row tile, chunk, lane). A lane takes every few requests."""

    def __init__(self, config: AttentionConfig, args: Arguments) -> None:
        self.batch, self.in_flight = args.seq_lens.shape[0], config.knob2
        self.cuts = Cuts(config, args)
        self.results = WideOutput(config, args)
        _, self.chunk, self.lane = cute.arch.block_idx()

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
        for first in cutlass.range(0, pieces.total, self.in_flight, unroll=1):
            self._add_from(pieces, first, statistics, output)
        self.results.write(request, self.chunk, statistics, output)

    @cute.jit
    def _read(self, slot: Int32, wanted: Boolean) -> tuple[cute.Tensor, cute.Tensor]:
        statistics, output = empty_result(CHUNK_COLUMNS)
        stored_statistics, stored = self.results.partial(slot, self.chunk, 1)
        if wanted:
            cute.autovec_copy(stored_statistics, statistics)
            cute.autovec_copy(stored[None, 0], cute.make_tensor(output.iterator, 4))
        return statistics, output

    def _add_from(
        self, pieces: Pieces, first: Int32, statistics: cute.Tensor, output: cute.Tensor
    ) -> None:
        numbers = [first + ahead for ahead in range(self.in_flight)]
        loaded = [self._read(pieces.slot(piece), piece < pieces.total) for piece in numbers]
        for row in range(2):
            reference = statistics[0, row]
            for piece_statistics, _ in loaded:
                reference = cute.arch.fmax(reference, piece_statistics[0, row])
            total, sums = Float32(0.0), [Float32(0.0)] * 2
            for piece_statistics, piece in [(statistics, output), *loaded]:
                weight = exp2(piece_statistics[0, row] - reference)
                total = fma(piece_statistics[1, row], weight, total)
                sums = [fma(piece[column, row], weight, sums[column]) for column in range(2)]
            statistics[0, row], statistics[1, row] = reference, total
            output[0, row], output[1, row] = sums
