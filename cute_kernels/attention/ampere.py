"""The "ampere" kernel: cp.async producer warps and mma.sync consumer warps."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import (
    CONSUMER_THREADS,
    AttentionConfig,
)
from cute_kernels.attention.decode import Decode, Loader, Products
from cute_kernels.attention.fragments import Fragments
from cute_kernels.attention.paging import find_beam, find_beam_pages, find_page
from cute_kernels.attention.request import Request, locate_tile
from cute_kernels.attention.schedule import Segment
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.warp_products import WarpProducts
from cute_kernels.primitives.numeric import in_range
from cute_kernels.primitives.sync import Ring, arrive_after_async_copies
from cute_kernels.primitives.tensors import LineCopy, copy_async, vector_at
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
        self.copy = LineCopy(self.dtype, config.swizzle_bytes, _PRODUCER_THREADS)

    @cute.jit
    def load(self, segment: Segment) -> None:
        for number in cutlass.range(segment.first_tile, segment.stop_tile, unroll=1):
            self._load_tile(segment.request, number)

    def _load_tile(self, request: Request, number: Int32) -> None:
        args = self.args
        tile = locate_tile(self.config, args, request, number)
        tokens = [tile.origin + row for row in self.copy.rows(self.thread, self.config.tile_tokens)]
        wanted = [(token, (token >= tile.start) & (token < tile.stop)) for token in tokens]
        if self.config.mode == "beams":
            beams = [(token, find_beam(args, request, tile, token, seen)) for token, seen in wanted]
            pages = [find_beam_pages(args, request, token, beam) for token, beam in beams]
            key_pages, value_pages = ([pair[part] for pair in pages] for part in range(2))
        else:
            key_pages = value_pages = [find_page(args, request, *each) for each in wanted]
        self._copy(args.k_cache, tokens, key_pages)
        if not self.config.latent:
            self._copy(args.v_cache, tokens, value_pages)

    def _copy(self, cache: cute.Tensor, tokens: list[Int32], pages: list[Int32]) -> None:
        page_size, head_dim, _, page_count = cache.shape
        head = cute.arch.block_idx()[1]
        slot = self.ring.next_empty()
        rows = self.copy.partition(self.thread, self.shared.tile(slot, self.dtype))
        for (_, channels), token, page in zip(rows, tokens, pages, strict=True):
            for channel, target in channels:
                at = (token & (page_size - 1), channel, head, page)
                valid = in_range(page, page_count) & (channel < head_dim)
                copy_async(vector_at(cache, at, self.copy.vector), target, valid)
        arrive_after_async_copies(self.ring.full(slot))


class AmpereDecode(Decode):
    producer_warps = _PRODUCER_WARPS
    producer_arrivals = _PRODUCER_THREADS

    def make_loader(
        self, args: Arguments, descriptors: Any, shared: SharedMemory, ring: Ring
    ) -> Loader:
        return AsyncCopyLoader(self.config, args, shared, ring)

    def make_products(self, fragments: Fragments, shared: SharedMemory) -> Products:
        return WarpProducts(self.config, fragments, shared)
