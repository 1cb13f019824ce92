"""Who a thread is. A block has its consumer warpgroups first, then its producer warps."""

import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig
from cute_kernels.primitives.warp import fresh_thread_index


def consumer_thread() -> Int32:
    return fresh_thread_index() & (CONSUMER_THREADS - 1)


def consumer_group(config: AttentionConfig) -> Int32 | int:
    """Producers count as the first group."""
    if config.groups == 1:
        return 0
    return cute.arch.make_warp_uniform((cute.arch.thread_idx()[0] >> 7) & (config.groups - 1))


def kv_head(config: AttentionConfig) -> Int32:
    if config.latent:
        return Int32(0)
    return cute.arch.block_idx()[1] * config.groups + consumer_group(config)


def row_tile(config: AttentionConfig) -> Int32:
    first = cute.arch.block_idx()[0] * config.row_tiles_per_block
    return first + consumer_group(config) if config.latent else first


def sync_consumers(config: AttentionConfig) -> None:
    """A barrier over this thread's warpgroup."""
    cute.arch.barrier(barrier_id=1 + consumer_group(config), number_of_threads=CONSUMER_THREADS)


def sync_tile_readers(config: AttentionConfig) -> None:
    """A barrier over the warpgroups that share each tile, where there are several."""
    if config.row_tiles_per_block > 1:
        threads = config.groups * CONSUMER_THREADS
        cute.arch.barrier(barrier_id=1 + config.groups, number_of_threads=threads)
