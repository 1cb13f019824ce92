"""Shared memory and its layouts."""

import itertools
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from cute_kernels.attention.config import (
    BARRIERS_PER_SLOT,
    CONSUMER_WARPS,
    MAX_MERGED_PIECES,
    TALLY_BYTES,
    AttentionConfig,
)
from cute_kernels.attention.roles import consumer_group
from cute_kernels.primitives.numeric import DTYPES
from cute_kernels.primitives.tensors import aligned
from cute_kernels.primitives.tracing import TraceObject

# What the wide kernel's scorer puts in `exchange` for each row and slot.
FACTOR, NORMALISER = range(2)


def core_matrix_layout(rows: int, columns: int, dtype: Any) -> cute.Layout:
    """K-major blocks of 8 rows by 16 bytes: free of bank conflicts without a swizzle."""
    width = 128 // dtype.width
    return cute.tile_to_shape(
        cute.make_layout((8, width), stride=(width, 1)), (rows, columns), order=(1, 0)
    )


def cache_tile_layout(config: AttentionConfig, dtype: Any) -> cute.Layout:
    """A K or V tile as (token, channel), before the swizzle: columns of one swizzle span each."""
    span = config.swizzle_bytes * 8 // dtype.width
    columns = config.row_bytes // config.swizzle_bytes
    return cute.make_layout(
        (config.tile_tokens, (span, columns)), stride=(span, (1, span * config.tile_tokens))
    )


def cache_swizzle(config: AttentionConfig) -> cute.Swizzle:
    """TMA's swizzle of 16-byte chunks, on byte addresses."""
    return cute.make_swizzle(3 if config.swizzle_bytes == 128 else 2, 4, 3)


class SharedMemory(TraceObject):
    def __init__(self, config: AttentionConfig) -> None:
        self.config = config
        self._base = cute.arch.get_dyn_smem(Uint8, alignment=1024)
        regions = config.group_regions
        starts = itertools.accumulate(regions.values(), initial=0)
        self._offsets = dict(zip(regions, starts, strict=False))
        self._group = consumer_group(config)
        groups, group_bytes = self._base + config.slots * config.slot_bytes, sum(regions.values())
        self._group_base = aligned(groups + self._group * group_bytes, 128)
        self.barriers = cute.recast_ptr(groups + config.groups * group_bytes, dtype=Int64)

        tally = cute.recast_ptr(self.barriers + BARRIERS_PER_SLOT * config.slots, dtype=Int32)
        self.tally = cute.make_tensor(tally, TALLY_BYTES // 4)

        q_dtype = DTYPES[config.q_operand_dtype]
        if config.wide:
            # Laid out as a cache tile, so that whole lines of a row arrive without bank conflicts.
            q = cute.recast_ptr(aligned(groups, 1024), cache_swizzle(config), q_dtype)
            self.q = cute.make_tensor(q, cache_tile_layout(config, q_dtype))
            # The rows of one thread of a transposed product lie in fours.
            rows = cute.make_layout((2, 4, 2, config.rows // 16), stride=(1, 4, 2, 16))
            layout = cute.make_layout(
                (rows.shape, 2, config.slots), stride=(rows.stride, config.rows, 2 * config.rows)
            )
            self.exchange = cute.make_tensor(self._pointer("exchange", Float32), layout)
        else:
            self.q = self.operand("q", config.key_width, q_dtype)
            self.p = self.operand("p", config.score_tokens, DTYPES[config.operand_dtype])
            self.exchange = self._floats("exchange", (CONSUMER_WARPS, config.rows))
            self.piece_weights = self._floats("piece_weights", (config.rows, MAX_MERGED_PIECES))
        self.row_scale = self._per_row("row_scale", Float32)
        self.row_sink = self._per_row("row_sink", Float32)
        self.row_query = self._per_row("row_query", Int32)
        self.row_head = self._per_row("row_head", Int32)
        self.flag = cute.make_tensor(self._pointer("flag", Int32), cute.make_layout(1))
        self.discard = self._pointer("discard", Int32)  # written by hints, and never read
        self.out_scale = self._floats("out_scale", (1,))

    def _pointer(self, region: str, dtype: Any) -> cute.Pointer:
        return cute.recast_ptr(self._group_base + self._offsets[region], dtype=dtype)

    def _floats(self, region: str, shape: tuple[int, ...]) -> cute.Tensor:
        return cute.make_tensor(self._pointer(region, Float32), cute.make_layout(shape))

    def _per_row(self, region: str, dtype: Any) -> cute.Tensor:
        return cute.make_tensor(self._pointer(region, dtype), cute.make_layout(self.config.rows))

    def operand(self, region: str, columns: int, dtype: Any) -> cute.Tensor:
        """An MMA's B operand, as (query row, column)."""
        layout = core_matrix_layout(self.config.rows, columns, dtype)
        return cute.make_tensor(self._pointer(region, dtype), layout)

    def _slot(self, slot: Int32, head: int | None = None) -> cute.Pointer:
        """The tile of this thread's own head, unless another is named."""
        own = 0 if self.config.latent else self._group
        tile = slot * self.config.heads_per_block + (own if head is None else head)
        return aligned(self._base + tile * self.config.tile_bytes, 1024)

    def unswizzled_tile(self, slot: Int32, dtype: Any) -> cute.Tensor:
        pointer = cute.recast_ptr(self._slot(slot), dtype=dtype)
        return cute.make_tensor(pointer, cache_tile_layout(self.config, dtype))

    def tile(
        self, slot: Int32, dtype: Any, transposed: bool = False, head: int | None = None
    ) -> cute.Tensor:
        """The swizzle is in the pointer: in a composed layout, the DSL mis-slices it."""
        layout = cache_tile_layout(self.config, dtype)
        pointer = cute.recast_ptr(self._slot(slot, head), cache_swizzle(self.config), dtype)
        return cute.make_tensor(pointer, cute.select(layout, [1, 0]) if transposed else layout)

    def weights(self, slot: Int32, dtype: Any) -> cute.Tensor:
        """The wide kernel's P, as (row, token). It replaces the channels that are not part of V."""
        config = self.config
        span = config.swizzle_bytes * 8 // dtype.width
        return cute.local_tile(self.tile(slot, dtype), (config.rows, span), (0, config.value_spans))
