"""The "hopper" kernel: a TMA producer warp and wgmma consumer warpgroups.

On an FP8 cache, Vᵀ Pᵀ runs on the FP8 tensor cores and K Qᵀ on the fp16 ones. Hopper's FP8
accumulator keeps 14 bits: plenty for a weighted mean, but an error in a logit is exponentiated.
"""

import itertools
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.decode import Products
from cute_kernels.attention.fragments import MMA_M, Fragments, m_block, make_accumulator
from cute_kernels.attention.operands import K_SPAN, CacheOperands, as_operand
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.softmax import rescale
from cute_kernels.attention.tma import TmaDecode
from cute_kernels.attention.weights import store_fp8_weights, store_weights
from cute_kernels.primitives.numeric import DTYPES, FP8, fma
from cute_kernels.primitives.wgmma import Wgmma

# Registers that one batch of asynchronous MMAs may hold for its operands, or for its results.
_BATCH_REGISTERS = 32
# The spans of tokens that one accumulator sums, and its block of channels.
Job = tuple[list[int], int]


def _batches(count: int, registers_each: int, registers: int) -> list[range]:
    size = max(1, registers // registers_each)
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


class HalfProducts:
    """A 16-bit cache: wgmma reads both K and V straight from shared memory."""

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments, self.shared = config, fragments, shared
        self.dtype = DTYPES[config.cache_dtype]
        self.score_mma = Wgmma(shared.q, OperandMajorMode.K)
        self.value_mma = Wgmma(shared.p, OperandMajorMode.MN)

    def scores(self, slot: Int32) -> cute.Tensor:
        scores = make_accumulator(self.config.tile_tokens, self.config.rows)
        self.score_mma.multiply(scores, self.shared.tile(slot, self.dtype), accumulate=False)
        return scores

    def store_weights(self, weights: cute.Tensor) -> None:
        store_weights(weights, self.fragments, self.shared)

    def accumulate(self, slot: Int32, output: cute.Tensor, factors: list[Float32]) -> None:
        rescale(output, factors)
        transposed = self.shared.tile(slot, self.dtype, transposed=True)
        values = cute.local_tile(
            transposed, (self.config.value_width, self.config.tile_tokens), (0, 0)
        )
        self.value_mma.multiply(output, values, accumulate=True)


class Fp8Products:
    """An FP8 cache. K is widened and V transposed on their way through registers."""

    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments, self.shared = config, fragments, shared
        self.operands = CacheOperands(config, shared, fragments.thread)
        self.score_mma = Wgmma(shared.q, OperandMajorMode.K if config.fp8_scores else None)
        self.value_mma = Wgmma(shared.operand("p", 2 * config.tile_tokens, FP8))

    def scores(self, slot: Int32) -> cute.Tensor:
        config = self.config
        scores = make_accumulator(config.tile_tokens, config.rows)
        if config.fp8_scores:
            self.score_mma.multiply(scores, self.shared.tile(slot, FP8), accumulate=False)
            return scores
        registers = _BATCH_REGISTERS // (2 if config.latent else 1)
        batches = _batches(config.key_width // K_SPAN, config.tile_tokens // 8, registers)
        for number, spans in enumerate(batches):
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

    def accumulate(self, slot: Int32, output: cute.Tensor, factors: list[Float32]) -> None:
        """The sums go through fresh accumulators: a long chain would truncate small weights."""
        config = self.config
        spans = range(config.tile_tokens // K_SPAN)
        chains = [list(spans)] if config.fp8_scores else [[span] for span in spans]
        jobs = [(chain, block) for chain in chains for block in range(config.value_width // MMA_M)]
        for numbers in _batches(len(jobs), config.rows // 2, _BATCH_REGISTERS):
            batch = [jobs[number] for number in numbers]
            sums = self._issue(batch, self._load_values(slot, batch))
            warpgroup.wait_group(0)
            for (chain, block), partial in zip(batch, sums, strict=True):
                target = m_block(output, block)
                for half, row in itertools.product(range(2), range(len(factors))):
                    factor = factors[row] if chain[0] == 0 else 1.0
                    target[half, row] = fma(target[half, row], factor, partial[half, row])

    def _load_values(self, slot: Int32, batch: list[Job]) -> list[list[cute.Tensor]]:
        return [
            [as_operand(self.operands.fp8_values(slot, span, block), FP8) for span in chain]
            for chain, block in batch
        ]

    def _issue(self, batch: list[Job], values: list[list[cute.Tensor]]) -> list[cute.Tensor]:
        sums = [make_accumulator(MMA_M, self.config.rows) for _ in batch]
        terms = (1, 0)  # the small remainders go first
        warpgroup.fence()
        for turn, (term, link) in enumerate(itertools.product(terms, range(len(values[0])))):
            for (chain, _), a, partial in zip(batch, values, sums, strict=True):
                step = term * self.config.tile_tokens // K_SPAN + chain[link]
                self.value_mma.issue(partial, a[link][None, None, 0], step, accumulate=turn > 0)
        warpgroup.commit_group()
        return sums


class HopperDecode(TmaDecode):
    def make_products(self, fragments: Fragments, shared: SharedMemory) -> Products:
        products = Fp8Products if self.config.byte_cache else HalfProducts
        return products(self.config, fragments, shared)
