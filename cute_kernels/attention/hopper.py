"""The "hopper" kernel: a TMA producer and a wgmma consumer warpgroup, two blocks to an SM.

On an FP8 cache, Vᵀ Pᵀ runs on the FP8 tensor cores and K Qᵀ on the fp16 ones. Hopper's FP8
accumulator keeps 14 bits: plenty for a weighted mean, but an error in a logit is exponentiated.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.decode import Products
from cute_kernels.attention.fragments import MMA_M, Fragments, flat, make_accumulator
from cute_kernels.attention.operands import K_SPAN, CacheOperands, as_operand
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.tma import TmaDecode
from cute_kernels.attention.weights import store_fp8_weights, store_weights
from cute_kernels.primitives.numeric import DTYPES, FP8

# Registers that one batch of asynchronous MMAs may hold for its operands, or for its results.
_BATCH_REGISTERS = 32


class Wgmma:
    """A 64 x rows MMA whose B operand, Q or P, lies in shared memory."""

    def __init__(self, b: cute.Tensor, a_major: OperandMajorMode | None = None) -> None:
        """A is in registers, or with `a_major` in shared memory."""
        self.rows, dtype = cute.size(b, mode=[0]), b.element_type
        shape = (MMA_M, self.rows, 256 // dtype.width)
        source = warpgroup.OperandSource.RMEM if a_major is None else warpgroup.OperandSource.SMEM
        operands = (source, OperandMajorMode.K if a_major is None else a_major, OperandMajorMode.K)
        if dtype is FP8:
            self.op = warpgroup.MmaF8Op(dtype, dtype, Float32, shape, *operands)
        else:
            self.op = warpgroup.MmaF16BF16Op(dtype, Float32, shape, *operands)
        self.tiled = cute.make_tiled_mma(self.op)
        self.b = self.tiled.make_fragment_B(self.tiled.get_slice(0).partition_B(b))

    def describe_a(self, a: cute.Tensor) -> cute.Tensor:
        return self.tiled.make_fragment_A(self.tiled.get_slice(0).partition_A(a))

    def issue(self, accumulator: cute.Tensor, a: cute.Tensor, step: int, accumulate: bool) -> None:
        blocks = cute.size(accumulator, mode=[0]) // 2
        c = cute.make_tensor(
            accumulator.iterator, cute.make_layout(((2, 2, self.rows // 8), blocks, 1))
        )
        atom = cute.make_mma_atom(self.op)
        atom.set(warpgroup.Field.ACCUMULATE, accumulate)
        cute.gemm(atom, c, a, self.b[None, None, step], c)


def _finish_wgmmas() -> None:
    warpgroup.commit_group()
    warpgroup.wait_group(0)


def _batches(count: int, registers_each: int) -> list[range]:
    size = max(1, _BATCH_REGISTERS // registers_each)
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


class HalfProducts:
    """A 16-bit cache: wgmma reads both K and V straight from shared memory."""

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments, self.shared = config, fragments, shared
        self.dtype = DTYPES[config.cache_dtype]
        self.score_mma = Wgmma(shared.q, OperandMajorMode.K)
        self.value_mma = Wgmma(shared.p, OperandMajorMode.MN)

    @staticmethod
    def _multiply(mma: Wgmma, result: cute.Tensor, tile: cute.Tensor, accumulate: bool) -> None:
        a = mma.describe_a(tile)
        warpgroup.fence()
        for step in range(cute.size(a, mode=[2])):
            mma.issue(result, a[None, None, step], step, accumulate or step > 0)
        _finish_wgmmas()

    def scores(self, slot: Int32) -> cute.Tensor:
        scores = make_accumulator(self.config.tile_tokens, self.config.rows)
        self._multiply(self.score_mma, scores, self.shared.tile(slot, self.dtype), False)
        return scores

    def store_weights(self, weights: cute.Tensor) -> None:
        store_weights(weights, self.fragments, self.shared)

    def accumulate(self, slot: Int32, output: cute.Tensor) -> None:
        transposed = self.shared.tile(slot, self.dtype, transposed=True)
        values = cute.local_tile(
            transposed, (self.config.value_width, self.config.tile_tokens), (0, 0)
        )
        self._multiply(self.value_mma, output, values, True)


class Fp8Products:
    """An FP8 cache. K is widened and V transposed on their way through registers."""

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments, self.shared = config, fragments, shared
        self.operands = CacheOperands(config, shared)
        self.score_mma = Wgmma(shared.q)
        self.value_mma = Wgmma(shared.operand("p", 2 * config.tile_tokens, FP8))

    def scores(self, slot: Int32) -> cute.Tensor:
        config = self.config
        scores = make_accumulator(config.tile_tokens, config.rows)
        for number, spans in enumerate(
            _batches(config.key_width // K_SPAN, config.tile_tokens // 8)
        ):
            if number > 1:
                warpgroup.wait_group(1)
            keys: list[Any] = [self.operands.keys(slot, span) for span in spans]
            warpgroup.fence()
            for span, words in zip(spans, keys, strict=True):
                a = as_operand(words, self.shared.q.element_type)
                for half in range(2):
                    step = 2 * span + half
                    self.score_mma.issue(scores, a[None, None, half], step, step > 0)
            warpgroup.commit_group()
        warpgroup.wait_group(0)
        return scores

    def store_weights(self, weights: cute.Tensor) -> None:
        store_fp8_weights(weights, self.fragments, self.shared)

    def accumulate(self, slot: Int32, output: cute.Tensor) -> None:
        """Each 32 tokens get a fresh accumulator: a long chain would truncate small weights."""
        config = self.config
        count = config.tile_tokens // K_SPAN
        for spans in _batches(count, cute.size(output)):
            values = [as_operand(self.operands.fp8_values(slot, span), FP8) for span in spans]
            sums = [make_accumulator(config.value_width, config.rows) for _ in spans]
            warpgroup.fence()
            for first_step, accumulate in ((count, False), (0, True)):  # the remainders go first
                for span, a, partial in zip(spans, values, sums, strict=True):
                    self.value_mma.issue(partial, a[None, None, 0], first_step + span, accumulate)
            _finish_wgmmas()
            for partial in sums:
                flat(output).store(flat(output).load() + flat(partial).load())


class HopperDecode(TmaDecode):
    def make_products(self, fragments: Fragments, shared: SharedMemory) -> Products:
        products = Fp8Products if self.config.byte_cache else HalfProducts
        return products(self.config, fragments, shared)
