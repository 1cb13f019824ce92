"""Who a thread is. A block has one consumer warpgroup for each of its KV heads, then producers."""

import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig


def consumer_thread() -> Int32:
    return cute.arch.thread_idx()[0] & (CONSUMER_THREADS - 1)


def consumer_group(config: AttentionConfig) -> Int32 | int:
    """Producers count as the first group."""
    if config.heads_per_block == 1:
        return 0
    group = (cute.arch.thread_idx()[0] >> 7) & (config.heads_per_block - 1)
    return cute.arch.make_warp_uniform(group)


def kv_head(config: AttentionConfig) -> Int32:
    return cute.arch.block_idx()[1] * config.heads_per_block + consumer_group(config)


def sync_consumers(config: AttentionConfig) -> None:
    """A barrier over this thread's warpgroup."""
    cute.arch.barrier(barrier_id=1 + consumer_group(config), number_of_threads=CONSUMER_THREADS)
