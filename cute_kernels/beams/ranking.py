"""Ranking a request's candidates: its pool's entries, then its live beams."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint8

from cute_kernels.beams.arguments import MISSING, NONE, Arguments, beam_length, scratch_of
from cute_kernels.beams.config import GatherTreeConfig
from cute_kernels.primitives.numeric import LOWEST_KEY, clamp, select, to_ordered
from cute_kernels.primitives.tensors import is_given
from cute_kernels.primitives.tracing import TraceObject


def _sort_key(score: Float32) -> Int32:
    """NaN goes last, and the two zeros tie."""
    return select(score == score, to_ordered(select(score == 0.0, Float32(0.0), score)), LOWEST_KEY)


class Ranking(TraceObject):
    """A candidate's rank is the number of others that beat it, which makes the sort stable."""

    def __init__(self, config: GatherTreeConfig, args: Arguments, request: Int32) -> None:
        self.args, self.request, self.beams = args, request, args.ids.shape[1]
        self.scratch = scratch_of(args, request)
        self.live_keys = cute.make_tensor(cute.arch.alloc_smem(Int32, config.slots), config.slots)

    @cute.jit
    def _live_key(self, beam: Int32) -> Int32:
        args, at = self.args, (self.request, beam)
        key = Int32(0)
        if is_given(args.scores):
            tokens, penalty = beam_length(args, *at), args.penalty
            if is_given(args.pool_sizes):
                tokens -= 1
                if is_given(args.finished):
                    tokens += Int32(args.finished[at] != 0)
            elif is_given(args.prompt_lengths):
                tokens -= clamp(args.prompt_lengths[at], 0, args.ids.shape[2])
            if is_given(args.penalties):
                penalty = args.penalties[self.request]
            count = Float32(cutlass.max(tokens, 1))
            key = _sort_key(
                args.scores[at] / select(penalty == 1.0, count, cute.math.pow(count, penalty))
            )
        return key

    @cute.jit
    def _key(self, candidate: Int32, pooled: Int32) -> Int32:
        key = Int32(0)
        if candidate < pooled:
            key = _sort_key(self.args.pool_normed[self.request, candidate])
        else:
            key = self.live_keys[candidate - pooled]
        return key

    @cute.jit
    def _record(self, rank: Int32, source: Int32) -> None:
        args, sources, cuts = self.args, self.scratch.source, self.scratch.cut
        out_lengths, out_scores = args.out_lengths, args.out_scores
        length, score = Int32(0), Float32(-math.inf)
        if source >= self.beams:
            length = clamp(
                args.pool_lengths[self.request, source - self.beams], 0, args.ids.shape[2]
            )
            score = args.pool_scores[self.request, source - self.beams]
        elif source != MISSING:
            length = beam_length(args, self.request, source)
            if is_given(args.scores):
                score = args.scores[self.request, source]
        sources[rank], cuts[rank] = source, length
        out_lengths[self.request, rank] = length
        if is_given(out_scores):
            out_scores[self.request, rank] = score

    @cute.jit
    def run(self) -> None:
        args, ranks, thread = self.args, self.scratch.rank, cute.arch.thread_idx()[0]
        pooled, live = Int32(0), self.beams
        if is_given(args.pool_sizes):
            pooled = clamp(args.pool_sizes[self.request], 0, args.pool_ids.shape[1])
            live = select(args.pool_done[self.request] != 0, Int32(0), live)
        if thread < self.beams:
            self.live_keys[thread] = self._live_key(thread)
            ranks[thread] = Uint8(NONE)
            if thread >= pooled + live:
                self._record(thread, Int32(MISSING))
        cute.arch.sync_threads()
        for candidate in cutlass.range(thread, pooled + live, cute.arch.block_dim()[0], unroll=1):
            key, rank = self._key(candidate, pooled), Int32(0)
            for rival in cutlass.range(pooled + live):
                other = self._key(rival, pooled)
                rank += Int32((other > key) | ((other == key) & (rival < candidate)))
            if rank < self.beams:
                self._record(
                    rank, select(candidate < pooled, self.beams + candidate, candidate - pooled)
                )
                if candidate >= pooled:
                    ranks[candidate - pooled] = Uint8(rank)
