"""Cache tiles as MMA operands in registers.

ldmatrix moves 16-bit elements, so an 8-bit tile is read as pairs of channels and sorted afterwards.
Every function returns words laid out as (A register, M block, K step).
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float16, Int32, Uint32
from cutlass.cute.nvgpu import warp

from cute_kernels.attention.config import CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.fragments import MMA_M
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import DTYPES, permute_bytes, widen_to_fp16

# Tokens or channels that one `CacheOperands` call covers along the MMA's K axis.
K_SPAN = 32


def load_matrices(
    source: cute.Tensor, thread: Int32, layout_tv: cute.Layout, tiler: Any, transpose: bool
) -> Any:
    """ldmatrix over a 16-bit tensor. `layout_tv` says which elements each thread receives."""
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(transpose, 4), source.element_type)
    copy = cute.make_tiled_copy(atom, layout_tv, tiler)
    mine = copy.get_slice(thread).partition_S(source)
    registers = cute.make_rmem_tensor(mine.shape, source.element_type)
    cute.copy(copy, mine, registers)
    blocks, steps = cute.size(mine, mode=[1]), cute.size(mine, mode=[2])
    return cute.make_tensor(
        cute.recast_ptr(registers.iterator, dtype=Uint32), cute.make_layout((4, blocks, steps))
    )


def as_operand(words: cute.Tensor, dtype: Any) -> cute.Tensor:
    """The same registers as an A fragment of `dtype`."""
    per_word = 32 // dtype.width
    layout = cute.make_layout(((per_word, 2, 2), words.shape[1], words.shape[2]))
    return cute.make_tensor(cute.recast_ptr(words.iterator, dtype=dtype), layout)


def _operand_a_layout() -> cute.Layout:
    return cute.make_layout(
        ((4, 8, CONSUMER_WARPS), (2, 2, 2)), stride=((2 * MMA_M, 1, 16), (MMA_M, 8, 8 * MMA_M))
    )


def load_operand_a(source: cute.Tensor, thread: Int32, transpose: bool) -> cute.Tensor:
    return load_matrices(source, thread, _operand_a_layout(), (MMA_M, 16), transpose)


def store_operand_a(registers: cute.Tensor, target: cute.Tensor, thread: Int32) -> None:
    """stmatrix of 16-bit elements in the order of an A operand, which is an accumulator's too."""
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(False, 4), target.element_type)
    copy = cute.make_tiled_copy(atom, _operand_a_layout(), (MMA_M, 16))
    mine = copy.get_slice(thread).partition_D(target)
    cute.copy(copy, cute.make_tensor(registers.iterator, mine.shape), mine)


class CacheOperands:
    def __init__(self, config: AttentionConfig, shared: SharedMemory, thread: Int32) -> None:
        self.config, self.shared, self.thread = config, shared, thread

    def _widen(self, word: Uint32) -> tuple[Uint32, Uint32]:
        return widen_to_fp16(word, DTYPES[self.config.cache_dtype], self.config.native_fp8)

    def fp8_keys(self, slot: Int32, span: int) -> cute.Tensor:
        """2 * K_SPAN channels of every token, as two FP8 steps."""
        return self._key_halves(slot, span, K_SPAN)

    def _key_halves(self, slot: Int32, span: int, width: int) -> cute.Tensor:
        tile = self.shared.tile(slot, Float16)
        source = cute.local_tile(tile, (self.config.score_tokens, width), (0, span))
        return load_operand_a(source, self.thread, transpose=False)

    def keys(self, slot: Int32, span: int) -> cute.Tensor:
        """K_SPAN channels of every token, as two 16-bit steps. See `QueryRows` for their order."""
        loaded = self._key_halves(slot, span, K_SPAN // 2 if self.config.byte_cache else K_SPAN)
        if not self.config.byte_cache:
            return loaded
        words = cute.make_rmem_tensor((4, loaded.shape[1], 2), Uint32)
        for block in range(loaded.shape[1]):
            for step in range(2):
                for half in range(2):
                    low, high = self._widen(loaded[2 * step + half, block, 0])
                    words[half, block, step], words[2 + half, block, step] = low, high
        return words

    def _value_pairs(self, slot: Int32, span: int, block: Int32 | int) -> cute.Tensor:
        """Word i holds two adjacent channels of two adjacent tokens from the i-th eight."""
        pairs = MMA_M // 2
        tile = self.shared.tile(slot, Float16, transposed=True)
        source = cute.local_tile(tile, (pairs, K_SPAN), (block, span))
        layout_tv = cute.make_layout(
            ((4, 8, CONSUMER_WARPS), (2, 4)), stride=((2 * pairs, 1, 8), (pairs, 8 * pairs))
        )
        return load_matrices(source, self.thread, layout_tv, (pairs, K_SPAN), transpose=True)

    def values(self, slot: Int32, span: int, block: int) -> cute.Tensor:
        """One M block of Vᵀ for K_SPAN tokens, as two 16-bit steps."""
        if not self.config.byte_cache:
            tile = self.shared.tile(slot, Float16, transposed=True)
            source = cute.local_tile(tile, (MMA_M, K_SPAN), (block, span))
            return load_operand_a(source, self.thread, transpose=True)
        loaded = self._value_pairs(slot, span, block)
        words = cute.make_rmem_tensor((4, 1, 2), Uint32)
        for eight in range(4):
            words[2 * eight], words[2 * eight + 1] = self._widen(
                permute_bytes(loaded[eight], 0, 0x3120)
            )
        return words

    def fp8_values(self, slot: Int32, span: int, block: Int32 | int) -> cute.Tensor:
        """The same as one FP8 step. Each 16 tokens run 0, 8, 1, 9, ..."""
        loaded = self._value_pairs(slot, span, block)
        words = cute.make_rmem_tensor(loaded.shape, Uint32)
        for first in (0, 2):
            words[first] = permute_bytes(loaded[first], loaded[first + 1], 0x6240)
            words[first + 1] = permute_bytes(loaded[first], loaded[first + 1], 0x7351)
        return words
