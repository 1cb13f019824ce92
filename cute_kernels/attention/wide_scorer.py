"""The wide MLA kernel's first stage: Q Kᵀ, with the query rows along M, and the softmax.

An FP8 weight is a single term here: the tensor cores are the limit, and FP8 queries allow 3%.
"""

import functools
import operator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint16
from cutlass.cute.nvgpu import OperandMajorMode

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS
from cute_kernels.attention.fragments import WideFragments, flat, make_wide_accumulator
from cute_kernels.attention.logits import Logits
from cute_kernels.attention.lookahead import Lookahead
from cute_kernels.attention.operands import store_operand_a
from cute_kernels.attention.request import Request, locate_tile
from cute_kernels.attention.roles import sync_consumers
from cute_kernels.attention.schedule import Schedule, Segment
from cute_kernels.attention.shared import FACTOR, NORMALISER, SharedMemory
from cute_kernels.attention.softmax import tile_reference
from cute_kernels.attention.tma import TmaDecode
from cute_kernels.attention.wide_output import WideRow
from cute_kernels.primitives.numeric import (
    NOTHING_SEEN,
    exp2,
    fma,
    pack_fp8,
    reciprocal_or_zero,
    select,
)
from cute_kernels.primitives.sync import Ring, arrive
from cute_kernels.primitives.tensors import LineCopy, copy_async, read_scale, vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_lanes
from cute_kernels.primitives.wgmma import Wgmma


class Scorer(TraceObject):
    def __init__(
        self, kernel: TmaDecode, args: Arguments, shared: SharedMemory, ring: Ring, relay: Ring
    ) -> None:
        config = kernel.config
        self.kernel, self.config, self.args, self.shared = kernel, config, args, shared
        self.ring, self.relay = ring, relay
        self.fragments = WideFragments(config)
        self.logits = Logits(config, args, self.fragments, shared)
        self.out_scale = read_scale(args.v_scale)
        self.peak, self.reference, self.total = (
            cute.make_rmem_tensor(2, Float32) for _ in range(3)
        )

    @cute.jit
    def run(self, schedule: Schedule) -> None:
        while schedule.has_work():
            segment = schedule.next_segment()
            self._stage_queries(segment.request)
            lookahead = Lookahead(self.config, self.args, self.shared)
            lookahead.for_next_request(segment.request, schedule.has_work())
            self.peak.fill(NOTHING_SEEN)
            self.reference.fill(NOTHING_SEEN)
            self.total.fill(0.0)
            for number in cutlass.range(segment.first_tile, segment.stop_tile, unroll=1):
                slot = self._score_tile(segment.request, number)
                if number == segment.stop_tile - 1:
                    self._finish(slot, segment)
                arrive(self.relay.full(slot))
            if self.fragments.quad_lane == 0:
                self._write_statistics(segment)

    def _stage_queries(self, request: Request) -> None:
        shared = self.shared
        copy = LineCopy(shared.q.element_type, self.config.swizzle_bytes, CONSUMER_THREADS)
        for row, channels in copy.partition(self.fragments.thread, shared.q):
            query = shared.row_query[row]
            head = self.args.q[request.index, query, shared.row_head[row], None]
            for channel, target in channels:
                copy_async(vector_at(head, channel, copy.vector), target, query < request.queries)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        self.kernel.publish_operands()

    def _write_statistics(self, segment: Segment) -> None:
        for row in range(2):
            target = WideRow.in_tile(self.args, self.shared, self.fragments.row(row))
            target.write_statistics(segment, self.reference[row], self.total[row])

    def _score_tile(self, request: Request, number: Int32) -> Int32:
        """Leaves the weights and their factors in the tile's slot, and returns that."""
        config, shared = self.config, self.shared
        tile = locate_tile(config, self.args, request, number)
        slot, scores = self.ring.next_full(), make_wide_accumulator(config.tile_tokens)
        keys = Wgmma(shared.tile(slot, shared.q.element_type), OperandMajorMode.K)
        keys.multiply(scores, shared.q, accumulate=False)
        sync_consumers(config)  # every warp has finished with the tile as K
        self.kernel.clear_unseen_values(shared, slot, tile)
        self.logits.from_scores(scores, request, tile)
        factors = [self._absorb(scores, row) for row in range(2)]
        self._store_weights(slot, scores)
        self._hand_over(slot, FACTOR, factors)
        cute.arch.fence_proxy("async.shared", space="cta")
        return slot

    def _finish(self, slot: Int32, segment: Segment) -> None:
        scale = select(segment.pieces.total > 1, Float32(1.0), self.out_scale)
        for row in range(2):
            self.total[row] = reduce_lanes(self.total[row], operator.add, lanes=4)
        normalisers = [scale * reciprocal_or_zero(self.total[row]) for row in range(2)]
        self._hand_over(slot, NORMALISER, normalisers)

    def _absorb(self, logits: cute.Tensor, row: int) -> Float32:
        """Turn a row's logits into weights in place. Returns the factor for its output."""
        tokens = range(self.fragments.tokens)
        largest = functools.reduce(cute.arch.fmax, [logits[token, row] for token in tokens])
        largest = reduce_lanes(largest, cute.arch.fmax, lanes=4)
        self.peak[row], reference = tile_reference(self.peak[row], largest)
        factor = exp2(self.reference[row] - reference)
        self.reference[row] = reference
        for token in tokens:
            logits[token, row] = exp2(logits[token, row] - reference)
        added = functools.reduce(operator.add, [logits[token, row] for token in tokens])
        self.total[row] = fma(self.total[row], factor, added)
        return factor

    @cute.jit
    def _hand_over(self, slot: Int32, what: cutlass.Constexpr, by_row: list[Float32]) -> None:
        lane, exchange = self.fragments.quad_lane, self.shared.exchange
        if lane < 2:
            exchange[self.fragments.row(lane), what, slot] = select(lane == 0, *by_row)

    def _store_weights(self, slot: Int32, weights: cute.Tensor) -> None:
        if self.config.byte_cache:
            target, stored = self.shared.weights(slot, Uint16), _as_fp8_pairs(weights)
        else:
            target = self.shared.weights(slot, self.shared.q.element_type)
            stored = cute.make_rmem_tensor(cute.size(weights), target.element_type)
            stored.store(flat(weights).load().to(target.element_type))
        store_operand_a(stored, target, self.fragments.thread)


def _as_fp8_pairs(weights: cute.Tensor) -> cute.Tensor:
    """Tokens i and i + 8 side by side, which is the order of `CacheOperands.fp8_values`."""
    registers = flat(weights)
    pairs = cute.make_rmem_tensor(cute.size(weights) // 2, Uint16)
    for index in range(cute.size(pairs)):
        first = index // 4 * 8 + index % 4
        pairs[index] = pack_fp8(registers[first], registers[first + 4])
    return pairs
