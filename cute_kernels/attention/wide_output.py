"""Results of the wide MLA kernel: its fragments, its partials and its output."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.softmax import NOTHING_SEEN, log_sum_exp
from cute_kernels.primitives.numeric import divide, reciprocal_or_zero
from cute_kernels.primitives.tensors import aligned, is_given, read_scale, vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import copy_if
from cute_kernels.primitives.warp import transpose_quad

# One MMA's accumulator is made of chunks: four registers, for two rows by two of eight columns.
CHUNK_COLUMNS = 8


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

    def __init__(self, config: AttentionConfig, thread: Int32) -> None:
        self.thread = thread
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

    def __init__(self, config: AttentionConfig, args: Arguments, thread: Int32) -> None:
        self.config, self.args = config, args
        self.fragments = WideFragments(config, thread)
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
            is_real = query < args.settings.queries
            self._store_row(args.out[(*at, None)], chunk, output[None, row], factor, is_real)
            if is_real & is_given(lse) & (chunk == 0) & (quad_lane == 0):
                lse[at] = log_sum_exp(statistics[0, row], statistics[1, row])

    def _store_row(
        self, target: cute.Tensor, chunk: Int32, sums: cute.Tensor, factor: Float32, wanted: Boolean
    ) -> None:
        """A quad's part of a chunk is half a sector, which is slow to write, so lanes trade up."""
        chunks, lane = cute.size(sums) // 2, self.fragments.quad_lane
        words = cute.make_rmem_tensor(chunks, Uint32)
        for index in range(chunks):
            pair = cute.make_tensor(
                cute.recast_ptr(words.iterator + index, dtype=target.element_type), 2
            )
            pair.store((sums[((None, index),)].load() * factor).to(target.element_type))
        size = min(chunks, 4)
        for first in range(0, chunks, size):
            mine = cute.make_tensor(words.iterator + first, size)
            if size > 1:
                transpose_quad(mine)
            channel = (chunk + first) * CHUNK_COLUMNS + 2 * size * lane
            copy_if(wanted, mine, cute.recast_tensor(vector_at(target, channel, 2 * size), Uint32))
