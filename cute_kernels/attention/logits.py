"""From raw scores to logits: the scale, the soft cap and every mask."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.fragments import ScoreFragments
from cute_kernels.attention.request import EVERY_BEAM, Request, Tile
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import LOG2_E, multiply, select
from cute_kernels.primitives.tensors import is_given, read_scale
from cute_kernels.primitives.tracing import TraceObject


class Logits(TraceObject):
    def __init__(
        self,
        config: AttentionConfig,
        args: Arguments,
        fragments: ScoreFragments,
        shared: SharedMemory,
    ) -> None:
        self.config = config
        self.args = args
        self.fragments = fragments
        self.shared = shared
        self.scale = read_scale(args.softmax_scale) * read_scale(args.k_scale)
        if config.latent:
            self.scale *= read_scale(args.q_scale)
        self.scale *= 1.0 / args.settings.softcap if config.softcap else LOG2_E

    def _row_scale(self, row: int) -> Float32:
        if not self.config.scales_rows:
            return self.scale
        return self.scale * self.shared.row_scale[self.fragments.row(row)]

    @cute.jit
    def from_scores(self, scores: cute.Tensor, request: Request, tile: Tile) -> None:
        """In place. Logits are in base 2, and -inf where a row may not look."""
        for row in cutlass.range_constexpr(self.fragments.rows):
            scale = self._row_scale(row)
            for token in cutlass.range_constexpr(self.fragments.tokens):
                logit = multiply(scores[token, row], scale)
                if const_expr(self.config.softcap):
                    logit = multiply(cute.math.tanh(logit), self.args.settings.softcap * LOG2_E)
                scores[token, row] = logit
        if self._needs_mask(request, tile):
            self._mask(scores, request, tile)

    def _needs_mask(self, request: Request, tile: Tile) -> Boolean:
        start, stop = tile.start, tile.stop
        if self.config.mode in ("drafts", "ragged"):
            start, stop = request.length - self.args.settings.window, stop - request.queries
        needed = (tile.origin < start) | (tile.origin + self.config.tile_tokens > stop)
        if self.config.tile_tokens < self.config.score_tokens:
            needed |= self.fragments.token(0) >= self.config.tile_tokens
        return needed | (tile.beam != EVERY_BEAM) if self.config.mode == "beams" else needed

    def _mask(self, logits: cute.Tensor, request: Request, tile: Tile) -> None:
        stop = cutlass.min(tile.stop, tile.origin + self.config.tile_tokens)
        for row in range(self.fragments.rows):
            query = self.shared.row_query[self.fragments.row(row)]
            if self.config.mode in ("drafts", "ragged"):
                words = self._draft_words(request, query)
            for index in range(self.fragments.tokens):
                token = tile.origin + self.fragments.token(index)
                visible = (token >= tile.start) & (token < stop)
                if self.config.mode in ("drafts", "ragged"):
                    visible &= self._draft_sees(request, query, token, *words)
                elif self.config.mode == "beams":
                    visible &= (tile.beam == EVERY_BEAM) | (tile.beam == query)
                logits[index, row] = select(visible, logits[index, row], -math.inf)

    @cute.jit
    def _draft_words(self, request: Request, query: Int32) -> tuple[Uint32, Uint32]:
        """The 64 bits that say which drafts this one sees."""
        causal = (cutlass.Uint64(2) << cutlass.Uint64(query & 63)) - 1
        low, high = Uint32(causal), Uint32(causal >> 32)
        mask = self.args.draft_mask
        if is_given(mask) & (query < request.queries):
            row = request.first_query + query
            low = Uint32(mask[request.index, row, 0])
            high = Uint32(mask[request.index, row, mask.shape[2] - 1])
        return low, high

    def _draft_sees(
        self, request: Request, query: Int32, token: Int32, low: Uint32, high: Uint32
    ) -> Boolean:
        prefix = request.length - request.queries
        position, draft = prefix + query, token - prefix
        bit = (select(draft < 32, low, high) >> Uint32(draft & 31)) & 1
        in_window = token > position - self.args.settings.window
        return (position >= 0) & in_window & ((draft < 0) | (bit != 0))
