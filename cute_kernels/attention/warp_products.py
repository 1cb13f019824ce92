"""Both products on mma.sync, with the four warps stacked along tokens and then along channels."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, const_expr
from cutlass.cute.nvgpu import warp

from cute_kernels.attention.config import CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.fragments import MMA_M, Fragments, m_block, make_accumulator
from cute_kernels.attention.operands import K_SPAN, CacheOperands, as_operand, load_matrices
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.softmax import rescale
from cute_kernels.attention.weights import store_weights
from cute_kernels.primitives.numeric import FP8
from cute_kernels.primitives.tracing import TraceObject


def _load_operand_b(b: cute.Tensor, thread: Int32, span: int) -> cute.Tensor:
    """Two MMA steps of Q or P. Every warp reads all of it."""
    rows, per_word = cute.size(b, mode=[0]), 32 // b.element_type.width
    halves = cute.local_tile(cute.recast_tensor(b, Float16), (rows, K_SPAN), (0, span))
    layout_tv = cute.make_layout(((4, 8, CONSUMER_WARPS), (2, 4)), stride=((16, 1, 0), (8, 64)))
    words = load_matrices(halves, thread, layout_tv, (8, K_SPAN), transpose=False)
    layout = cute.make_layout(
        ((per_word, 2), rows // 8, 2), stride=((1, per_word), 4 * per_word, 2 * per_word)
    )
    return cute.make_tensor(cute.recast_ptr(words.iterator, dtype=b.element_type), layout)


def _multiply(result: cute.Tensor, a_words: cute.Tensor, b: cute.Tensor) -> None:
    dtype, rows = b.element_type, 8 * b.shape[1]
    op: Any = warp.MmaFP8Op if dtype is FP8 else warp.MmaF16BF16Op
    mma = cute.make_tiled_mma(
        op(dtype, Float32, (16, 8, 256 // dtype.width)), (CONSUMER_WARPS, 1, 1)
    )
    layout = cute.make_layout(((2, 2), a_words.shape[1], rows // 8), stride=((1, 2), rows // 2, 4))
    c = cute.make_tensor(result.iterator, layout)
    cute.gemm(mma, c, as_operand(a_words, dtype), b, c)


class WarpProducts(TraceObject):
    def __init__(self, config: AttentionConfig, fragments: Fragments, shared: SharedMemory) -> None:
        self.config, self.fragments, self.shared = config, fragments, shared
        self.operands = CacheOperands(config, shared, fragments.thread)

    @cute.jit
    def scores(self, slot: Int32) -> cute.Tensor:
        config = self.config
        scores = make_accumulator(config.score_tokens, config.rows)
        scores.fill(0.0)
        if const_expr(config.tile_tokens == config.score_tokens):
            self._add_scores(slot, scores)
        elif cute.arch.make_warp_uniform(self.fragments.warp) * 16 < config.tile_tokens:
            self._add_scores(slot, scores)
        return scores

    def _add_scores(self, slot: Int32, scores: cute.Tensor) -> None:
        fp8 = self.config.fp8_scores
        for span in range(self.config.key_width // (2 * K_SPAN if fp8 else K_SPAN)):
            keys = self.operands.fp8_keys(slot, span) if fp8 else self.operands.keys(slot, span)
            _multiply(scores, keys, _load_operand_b(self.shared.q, self.fragments.thread, span))

    def store_weights(self, weights: cute.Tensor) -> None:
        store_weights(weights, self.fragments, self.shared)

    def accumulate(self, slot: Int32, output: cute.Tensor, factors: list[Float32]) -> None:
        rescale(output, factors)
        for span in range(self.config.tile_tokens // K_SPAN):
            weights = _load_operand_b(self.shared.p, self.fragments.thread, span)
            for block in range(self.config.value_width // MMA_M):
                _multiply(m_block(output, block), self.operands.values(slot, span, block), weights)
