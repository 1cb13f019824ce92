"""The TMA producer: one warp that copies whole boxes of a page."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32, const_expr
from cutlass.cute.nvgpu import cpasync

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig
from cute_kernels.attention.decode import Decode, Loader
from cute_kernels.attention.paging import find_page
from cute_kernels.attention.request import Request, Tile, locate_tile
from cute_kernels.attention.roles import sync_consumers, sync_tile_readers
from cute_kernels.attention.schedule import Segment
from cute_kernels.attention.shared import SharedMemory, cache_swizzle
from cute_kernels.dtypes import dtype_bytes
from cute_kernels.primitives.numeric import divide
from cute_kernels.primitives.sync import Ring
from cute_kernels.primitives.tensors import vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import fresh_thread_index

# The cache is read once. Evicted first, it leaves the L2 to the output, whose write-backs would
# otherwise interrupt DRAM's reads.
_EVICT_FIRST = 0x12F0000000000000


class Descriptor(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor


def _box(config: AttentionConfig) -> tuple[int, int]:
    return config.box_tokens, config.swizzle_bytes // dtype_bytes(config.cache_dtype)


def _describe(config: AttentionConfig, cache: cute.Tensor) -> Descriptor:
    box = _box(config)
    layout = cute.make_composed_layout(
        cache_swizzle(config), 0, cute.make_layout(box, stride=(box[1], 1))
    )
    plain, multicast = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileG2SMulticastOp
    op = multicast() if config.cluster > 1 else plain()
    return Descriptor(*cpasync.make_tiled_tma_atom(op, cache, layout, box, config.cluster))


class TmaLoader(TraceObject):
    """TMA fills what lies outside a page with zeros, and invalid pages too."""

    def __init__(
        self,
        config: AttentionConfig,
        args: Arguments,
        descriptors: tuple[Descriptor, ...],
        shared: SharedMemory,
        ring: Ring,
    ) -> None:
        self.config, self.args, self.descriptors = config, args, descriptors
        self.shared, self.ring = shared, ring
        self.boxes = config.tile_tokens // config.box_tokens

    def _pages_by_lane(self, request: Request, number: Int32) -> Int32:
        """Lane i looks up box i."""
        tile = locate_tile(self.config, self.args, request, number)
        size = self.config.box_tokens
        token = tile.origin + tile.shift + (cute.arch.lane_idx() & (self.boxes - 1)) * size
        return find_page(
            self.args, request, token, (token < tile.stop) & (token + size > tile.start)
        )

    @cute.jit
    def load(self, segment: Segment) -> None:
        request = segment.request
        pages = self._pages_by_lane(request, segment.first_tile)
        for number in cutlass.range(segment.first_tile, segment.stop_tile, unroll=1):
            upcoming = self._pages_by_lane(request, number + 1)
            self._load_tile(locate_tile(self.config, self.args, request, number), pages)
            pages = upcoming

    def _load_tile(self, tile: Tile, pages_by_lane: Int32) -> None:
        pages = [cute.arch.shuffle_sync(pages_by_lane, box) for box in range(self.boxes)]
        for descriptor in self.descriptors:
            slot = self.ring.next_empty()
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(
                    self.ring.full(slot), self.config.slot_bytes
                )
            self._copy_boxes(descriptor, slot, tile, pages)

    def _copy_boxes(
        self, descriptor: Descriptor, slot: Int32, tile: Tile, pages: list[Any]
    ) -> None:
        """Neighbouring heads take turns, so that their requests reach DRAM together."""
        config, box, cache = self.config, _box(self.config), self.args.k_cache
        coordinates = cute.domain_offset((-tile.shift, 0, 0, 0), descriptor.coordinates)
        sources = cute.group_modes(cute.flat_divide(coordinates, box), 0, 2)
        multicast = (
            {"mcast_mask": cutlass.Int16(2**config.cluster - 1)} if config.cluster > 1 else {}
        )
        for index, page in enumerate(pages):
            token = tile.origin + tile.shift + index * box[0]
            in_page = divide(token & (cache.shape[0] - 1), box[0])
            for head in range(config.heads_per_block):
                targets = cute.flat_divide(
                    self.shared.tile(slot, cache.element_type, head=head),
                    box,
                )
                target, source = cpasync.tma_partition(
                    descriptor.atom,
                    cute.arch.block_idx_in_cluster() if config.cluster > 1 else 0,
                    cute.make_layout(config.cluster),
                    cute.group_modes(targets, 0, 2),
                    sources,
                )
                cache_head = cute.arch.block_idx()[1] * config.heads_per_block + head
                for column in range(config.key_width // box[1]):
                    cute.copy(
                        descriptor.atom,
                        source[None, in_page, column, cache_head, page],
                        target[None, index, column],
                        tma_bar_ptr=self.ring.full(slot),
                        cache_policy=cutlass.Int64(_EVICT_FIRST),
                        **multicast,
                    )


class TmaDecode(Decode):
    """A kernel whose tiles arrive by TMA."""

    producer_warps = 1
    producer_arrivals = 1

    def make_descriptors(self, args: Arguments) -> tuple[Descriptor, ...]:
        caches = [args.k_cache] if self.config.latent else [args.k_cache, args.v_cache]
        return tuple(_describe(self.config, cache) for cache in caches)

    def set_up(self, descriptors: tuple[Descriptor, ...]) -> None:
        cute.arch.mbarrier_init_fence()
        for descriptor in descriptors:
            cpasync.prefetch_descriptor(descriptor.atom)

    def make_loader(
        self, args: Arguments, descriptors: Any, shared: SharedMemory, ring: Ring
    ) -> Loader:
        return TmaLoader(self.config, args, descriptors, shared, ring)

    @cute.jit
    def clear_unseen_values(self, shared: SharedMemory, slot: Int32, tile: Tile) -> None:
        config = self.config
        if (tile.origin < tile.start) | (tile.origin + config.tile_tokens > tile.stop):
            sync_tile_readers(config)
            # The swizzle moves chunks within a row only, so whole rows are cleared without it.
            words = shared.unswizzled_tile(slot, Uint32)
            zeros = cute.make_rmem_tensor(4, Uint32)
            zeros.fill(0)
            threads, row_threads = (
                config.row_tiles_per_block * CONSUMER_THREADS,
                config.swizzle_bytes // 16,
            )
            thread = fresh_thread_index() & (threads - 1)
            first = divide(thread, row_threads)
            for row in cutlass.range(first, config.tile_tokens, threads // row_threads, unroll=1):
                if (tile.origin + row < tile.start) | (tile.origin + row >= tile.stop):
                    for column in cutlass.range_constexpr(config.value_spans):
                        at = (row, ((thread & (row_threads - 1)) * 4, column))
                        cute.autovec_copy(zeros, vector_at(words, at, 4))
            if const_expr(config.row_tiles_per_block > 1):
                cute.arch.fence_proxy("async.shared", space="cta")
            sync_tile_readers(config)

    def publish_operands(self) -> None:
        cute.arch.fence_proxy("async.shared", space="cta")
        sync_consumers(self.config)
