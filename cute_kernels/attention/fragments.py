"""Which elements of a product each consumer thread holds.

The kernels compute Sᵀ = K Qᵀ and Oᵀ = Vᵀ Pᵀ, so that tokens and channels fill the MMA's M axis
and the few query rows are N. One wgmma and four mma.sync warps stacked along M lay out their
accumulators alike, which lets every kernel share the code between the two products.
"""

from typing import Protocol

import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.attention.config import CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.roles import consumer_thread
from cute_kernels.primitives.tracing import TraceObject

MMA_M = 16 * CONSUMER_WARPS
# One MMA's accumulator is made of chunks: four registers, for two rows by two of eight columns.
CHUNK_COLUMNS = 8


def _accumulator_layout(extent: int, rows: int) -> cute.Layout:
    return cute.make_layout(((2, extent // MMA_M), (2, rows // 8)), stride=((2, rows // 2), (1, 4)))


def make_accumulator(extent: int, rows: int) -> cute.Tensor:
    """This thread's part of an (extent, rows) product, as (token or channel, query row)."""
    return cute.make_rmem_tensor(_accumulator_layout(extent, rows), Float32)


def m_block(accumulator: cute.Tensor, block: int, extent: int = MMA_M) -> cute.Tensor:
    """One `extent`-high block of an accumulator."""
    layout = _accumulator_layout(extent, 4 * cute.size(accumulator, mode=[1]))
    return cute.make_tensor(accumulator.iterator + block * cute.size(layout), layout)


def flat(registers: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(registers.iterator, cute.make_layout(cute.size(registers)))


class ScoreFragments(Protocol):
    """The tokens and query rows of a thread's scores."""

    tokens: int
    rows: int

    def token(self, index: int) -> Int32: ...

    def row(self, index: int) -> Int32: ...


class Fragments(TraceObject):
    """Maps an accumulator's indices to tokens, channels and query rows."""

    def __init__(self, config: AttentionConfig) -> None:
        self.thread = consumer_thread()
        self.warp, self.quad, self.quad_lane = (
            self.thread >> 5,
            (self.thread >> 2) & 7,
            self.thread & 3,
        )
        self.tokens = config.score_tokens // MMA_M * 2
        self.channels = config.value_width // MMA_M * 2
        self.rows = config.rows // 4
        # An 8-bit V is transposed in pairs of channels, which interleaves a warp's two halves.
        self._channel_strides = (2, 1) if config.byte_cache else (1, 8)

    def _along_m(self, index: int, count: int, by_quad: int, by_half: int) -> Int32:
        layout = cute.make_layout(
            (8, CONSUMER_WARPS, (2, count // 2)), stride=(by_quad, 16, (by_half, MMA_M))
        )
        return layout((self.quad, self.warp, index))

    def token(self, index: int) -> Int32:
        return self._along_m(index, self.tokens, 1, 8)

    def channel(self, index: int) -> Int32:
        return self._along_m(index, self.channels, *self._channel_strides)

    def row(self, index: Int32 | int) -> Int32:
        layout = cute.make_layout((4, (2, self.rows // 2)), stride=(2, (1, 8)))
        return layout((self.quad_lane, index))


def make_wide_accumulator(columns: int) -> cute.Tensor:
    """This thread's part of a (64 rows, columns) product, as (column, row)."""
    layout = cute.make_layout(((2, columns // CHUNK_COLUMNS), 2), stride=((1, 4), 2))
    return cute.make_rmem_tensor(layout, Float32)


class WideFragments(TraceObject):
    """As `Fragments`, for products that have the query rows along M."""

    rows = 2

    def __init__(self, config: AttentionConfig) -> None:
        self.thread = consumer_thread()
        self.quad_lane = self.thread & 3
        self.tokens = config.tile_tokens // 4

    def row(self, index: Int32 | int) -> Int32:
        layout = cute.make_layout(((4, 8, CONSUMER_WARPS), 2), stride=((0, 1, 16), 8))
        return layout((self.thread, index))

    def token(self, index: int) -> Int32:
        layout = cute.make_layout((4, (2, self.tokens // 2)), stride=(2, (1, CHUNK_COLUMNS)))
        return layout((self.quad_lane, index))
