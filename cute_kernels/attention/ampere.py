"""The "ampere" kernel: cp.async producer warps and mma.sync consumer warps."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import cpasync, warp

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import (
    CONSUMER_THREADS,
    CONSUMER_WARPS,
    AttentionConfig,
    dtype_bytes,
)
from cute_kernels.attention.decode import Decode, Loader, Products
from cute_kernels.attention.fragments import Fragments, make_accumulator
from cute_kernels.attention.operands import K_SPAN, CacheOperands, as_operand, load_matrices
from cute_kernels.attention.paging import find_beam, find_beam_pages, find_page
from cute_kernels.attention.request import Request, locate_tile
from cute_kernels.attention.schedule import Segment
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.weights import store_weights
from cute_kernels.primitives.numeric import divide, in_range
from cute_kernels.primitives.sync import Ring, arrive_after_async_copies
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject

_PRODUCER_WARPS = 2
_PRODUCER_THREADS = 32 * _PRODUCER_WARPS


class AsyncCopyLoader(TraceObject):
    """Looks up every token on its own, as beams need, and fills what no row sees with zeros."""

    def __init__(
        self, config: AttentionConfig, args: Arguments, shared: SharedMemory, ring: Ring
    ) -> None:
        self.config, self.args, self.shared, self.ring = config, args, shared, ring
        self.thread = cute.arch.thread_idx()[0] - CONSUMER_THREADS
        self.dtype = args.k_cache.element_type
        self.vector = 16 // dtype_bytes(config.cache_dtype)
        row_threads = config.swizzle_bytes // 16
        rows_at_once = _PRODUCER_THREADS // row_threads
        self.atom = cute.make_copy_atom(
            cpasync.CopyG2SOp(cache_mode=cute.nvgpu.LoadCacheMode.GLOBAL),
            self.dtype,
            num_bits_per_copy=128,
        )
        self.tiled_copy = cute.make_tiled_copy_tv(
            self.atom,
            cute.make_layout((rows_at_once, row_threads), stride=(row_threads, 1)),
            cute.make_layout((1, self.vector)),
        )
        first_row = divide(self.thread, row_threads)
        first_channel = (self.thread & (row_threads - 1)) * self.vector
        self.rows = [first_row + row for row in range(0, config.tile_tokens, rows_at_once)]
        self.channels = [
            first_channel + channel
            for channel in range(0, config.key_width, row_threads * self.vector)
        ]

    @cute.jit
    def load(self, segment: Segment) -> None:
        for number in cutlass.range(segment.first_tile, segment.stop_tile, unroll=1):
            self._load_tile(segment.request, number)

    def _load_tile(self, request: Request, number: Int32) -> None:
        args = self.args
        tile = locate_tile(self.config, args, request, number)
        tokens = [tile.origin + row for row in self.rows]
        wanted = [(token, (token >= tile.start) & (token < tile.stop)) for token in tokens]
        if self.config.mode == "beams":
            beams = [(token, find_beam(args, request, tile, token, seen)) for token, seen in wanted]
            pages = [find_beam_pages(args, request, token, beam) for token, beam in beams]
            key_pages, value_pages = ([pair[part] for pair in pages] for part in range(2))
        else:
            key_pages = value_pages = [find_page(args, request, *each) for each in wanted]
        self._copy(args.k_cache, tokens, key_pages)
        self._copy(args.v_cache, tokens, value_pages)

    def _copy(self, cache: cute.Tensor, tokens: list[Int32], pages: list[Int32]) -> None:
        page_size, head_dim, _, page_count = cache.shape
        head = cute.arch.block_idx()[1]
        slot = self.ring.next_empty()
        target = self.tiled_copy.get_slice(self.thread).partition_D(
            self.shared.tile(slot, self.dtype)
        )
        for row, (token, page) in enumerate(zip(tokens, pages, strict=True)):
            for column, channel in enumerate(self.channels):
                valid = cute.make_rmem_tensor(1, Boolean)
                valid[0] = in_range(page, page_count) & (channel < head_dim)
                source = vector_at(
                    cache, (token & (page_size - 1), channel, head, page), self.vector
                )
                chunk = target[None, row, column]
                cute.copy(
                    self.atom,
                    cute.make_tensor(source.iterator, cute.make_layout(chunk.shape)),
                    chunk,
                    pred=valid,
                )
        arrive_after_async_copies(self.ring.full(slot))


class WarpProducts:
    """16-bit mma.sync, with the four warps stacked along tokens and then along channels."""

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments, self.shared = config, fragments, shared
        self.operands = CacheOperands(config, shared)
        self.dtype = shared.q.element_type
        self.mma = cute.make_tiled_mma(
            warp.MmaF16BF16Op(self.dtype, Float32, (16, 8, 16)), (CONSUMER_WARPS, 1, 1)
        )

    def _multiply(
        self, result: cute.Tensor, a_words: cute.Tensor, b: cute.Tensor, span: int
    ) -> None:
        rows = self.config.rows
        # Every warp reads all of B.
        layout_tv = cute.make_layout(((4, 8, CONSUMER_WARPS), (2, 4)), stride=((16, 1, 0), (8, 64)))
        source = cute.local_tile(b, (rows, K_SPAN), (0, span))
        b_words = load_matrices(source, layout_tv, (8, K_SPAN), transpose=False)
        b_fragment = cute.make_tensor(
            cute.recast_ptr(b_words.iterator, dtype=self.dtype),
            cute.make_layout(((2, 2), rows // 8, 2), stride=((1, 2), 8, 4)),
        )
        c = cute.make_tensor(
            result.iterator,
            cute.make_layout(((2, 2), a_words.shape[1], rows // 8), stride=((1, 2), rows // 2, 4)),
        )
        cute.gemm(self.mma, c, as_operand(a_words, self.dtype), b_fragment, c)

    def scores(self, slot: Int32) -> cute.Tensor:
        scores = make_accumulator(self.config.tile_tokens, self.config.rows)
        scores.fill(0.0)
        for span in range(self.config.key_width // K_SPAN):
            self._multiply(scores, self.operands.keys(slot, span), self.shared.q, span)
        return scores

    def store_weights(self, weights: cute.Tensor) -> None:
        store_weights(weights, self.fragments, self.shared)

    def accumulate(self, slot: Int32, output: cute.Tensor) -> None:
        for span in range(self.config.tile_tokens // K_SPAN):
            self._multiply(output, self.operands.values(slot, span), self.shared.p, span)


class AmpereDecode(Decode):
    producer_warps = _PRODUCER_WARPS
    producer_arrivals = _PRODUCER_THREADS

    def make_loader(
        self, args: Arguments, descriptors: Any, shared: SharedMemory, ring: Ring
    ) -> Loader:
        return AsyncCopyLoader(self.config, args, shared, ring)

    def make_products(self, fragments: Fragments, shared: SharedMemory) -> Products:
        return WarpProducts(self.config, fragments, shared)
