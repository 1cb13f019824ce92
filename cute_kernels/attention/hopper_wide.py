"""The "hopper" MLA kernel for many heads on a 16-bit cache, where the tensor cores are the limit.

Here 64 query rows fill wgmma's M axis, so the products are not transposed. Their output takes half
of the SM's registers, and the work is split four ways: a TMA producer, a warpgroup that scores a
tile and takes its softmax, and two that each accumulate half of the channels one tile behind it.
"""

import functools
import operator
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cute_kernels.attention.arguments import Arguments, make_arguments
from cute_kernels.attention.config import CONSUMER_THREADS, CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.fragments import flat
from cute_kernels.attention.logits import Logits
from cute_kernels.attention.operands import as_operand, load_operand_a
from cute_kernels.attention.paging import prefetch_tables
from cute_kernels.attention.query import QueryRows
from cute_kernels.attention.request import Request, locate_tile
from cute_kernels.attention.roles import consumer_thread, sync_consumers
from cute_kernels.attention.schedule import Schedule
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.signature import Operands, Settings
from cute_kernels.attention.softmax import NOTHING_SEEN, tile_reference
from cute_kernels.attention.tma import TmaDecode
from cute_kernels.attention.wide_merge import MERGE_LANES, WideMerger
from cute_kernels.attention.wide_output import (
    CHUNK_COLUMNS,
    WideFragments,
    WideOutput,
    empty_result,
    make_wide_accumulator,
)
from cute_kernels.primitives.numeric import exp2, fma
from cute_kernels.primitives.sync import (
    Ring,
    arrive,
    init_barrier,
    wait_for_previous_kernel,
)
from cute_kernels.primitives.tensors import LineCopy, copy_async, vector_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import reduce_lanes, warp_index
from cute_kernels.primitives.wgmma import Wgmma

_SCORER, _PRODUCER = 0, 3  # the two warpgroups between them accumulate
_FACTOR, _REFERENCE, _TOTAL = range(3)


def _weights_in(config: AttentionConfig, shared: SharedMemory, slot: Int32) -> cute.Tensor:
    """P as (row, token). It replaces the tile's last 64 channels, which are not part of V."""
    tile = shared.tile(slot, shared.q.element_type)
    return cute.local_tile(tile, (config.rows, config.tile_tokens), (0, config.value_width // 64))


def _halves(accumulator: cute.Tensor) -> list[cute.Tensor]:
    size = cute.size(accumulator) // 2
    return [cute.make_tensor(accumulator.iterator + start, size) for start in (0, size)]


class Scorer(TraceObject):
    def __init__(self, kernel: TmaDecode, args: Arguments, shared: SharedMemory) -> None:
        config = kernel.config
        self.kernel, self.config, self.args, self.shared = kernel, config, args, shared
        self.ring = Ring(shared.barriers, config.slots)
        self.relay = Ring(shared.barriers, config.slots, relay=True)
        self.fragments = WideFragments(config, consumer_thread())
        self.schedule = Schedule(config, args)
        self.logits = Logits(config, args, self.fragments, shared)
        self.peak, self.reference, self.total = (
            cute.make_rmem_tensor(2, Float32) for _ in range(3)
        )

    @cute.jit
    def run(self) -> None:
        while self.schedule.has_work():
            segment = self.schedule.next_segment()
            self._stage_queries(segment.request)
            self.peak.fill(NOTHING_SEEN)
            self.reference.fill(NOTHING_SEEN)
            self.total.fill(0.0)
            for number in cutlass.range(segment.first_tile, segment.stop_tile, unroll=1):
                self._score_tile(segment.request, number)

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

    def _score_tile(self, request: Request, number: Int32) -> None:
        config, shared = self.config, self.shared
        tile = locate_tile(config, self.args, request, number)
        slot, scores = self.ring.next_full(), make_wide_accumulator(config.tile_tokens)
        keys = Wgmma(shared.tile(slot, shared.q.element_type), OperandMajorMode.K)
        keys.multiply(scores, shared.q, accumulate=False)
        self.logits.from_scores(scores, request, tile)
        for row in range(2):
            self._absorb(slot, scores, row)
        self.kernel.clear_unseen_values(shared, slot, tile)
        sync_consumers(config)  # every warp has finished with the channels that P replaces
        self._store_weights(scores, _weights_in(config, shared, slot))
        cute.arch.fence_proxy("async.shared", space="cta")
        arrive(self.relay.full(slot))

    def _absorb(self, slot: Int32, logits: cute.Tensor, row: int) -> None:
        tokens = range(self.fragments.tokens)
        largest = functools.reduce(cute.arch.fmax, [logits[token, row] for token in tokens])
        largest = reduce_lanes(largest, cute.arch.fmax, lanes=4)
        self.peak[row], reference = tile_reference(self.peak[row], largest)
        factor = exp2(self.reference[row] - reference)
        self.reference[row] = reference
        for token in tokens:
            logits[token, row] = exp2(logits[token, row] - reference)
        added = functools.reduce(operator.add, [logits[token, row] for token in tokens])
        self.total[row] = fma(self.total[row], factor, reduce_lanes(added, operator.add, lanes=4))
        self._hand_over(slot, row, factor)

    @cute.jit
    def _hand_over(self, slot: Int32, row: cutlass.Constexpr, factor: Float32) -> None:
        target = self.shared.exchange[self.fragments.row(row), None, slot]
        if self.fragments.quad_lane == 0:
            target[_FACTOR] = factor
            target[_REFERENCE], target[_TOTAL] = self.reference[row], self.total[row]

    def _store_weights(self, weights: cute.Tensor, target: cute.Tensor) -> None:
        dtype = target.element_type
        mma = Wgmma(target, OperandMajorMode.K).tiled
        atom = cute.make_copy_atom(cute.nvgpu.warp.StMatrix8x8x16bOp(False, 4), dtype)
        copy = cute.make_tiled_copy_C(atom, mma)
        mine = copy.get_slice(self.fragments.thread).partition_D(target)
        narrow = cute.make_rmem_tensor(mine.shape, dtype)
        flat(narrow).store(flat(weights).load().to(dtype))
        cute.copy(copy, narrow, mine)


class Accumulator(TraceObject):
    def __init__(
        self, config: AttentionConfig, args: Arguments, shared: SharedMemory, half: Int32
    ) -> None:
        self.config, self.shared, self.half = config, shared, half
        self.width = config.value_width // 2
        self.ring = Ring(shared.barriers, config.slots, relay=True)
        self.schedule = Schedule(config, args)
        self.results = WideOutput(config, args, consumer_thread())

    @cute.jit
    def run(self) -> None:
        chunk = self.half * (self.width // CHUNK_COLUMNS)
        while self.schedule.has_work():
            request, first_tile, stop_tile, pieces = self.schedule.next_segment()
            statistics, output = empty_result(self.width)
            for _ in cutlass.range(first_tile, stop_tile, unroll=1):
                self._add_tile(statistics, output)
            slot = pieces.slot(pieces.mine)
            if pieces.total > 1:
                self.results.write_partial(slot, chunk, statistics, output)
            else:
                self.results.write(request.index, chunk, statistics, output)

    def _add_tile(self, statistics: cute.Tensor, output: cute.Tensor) -> None:
        config, shared = self.config, self.shared
        slot = self.ring.next_full()
        for row in range(2):
            given = shared.exchange[self.results.fragments.row(row), None, slot]
            statistics[0, row], statistics[1, row] = given[_REFERENCE], given[_TOTAL]
            output[None, row].store(output[None, row].load() * given[_FACTOR])
        dtype = shared.q.element_type
        stored, thread = _weights_in(config, shared, slot), self.results.fragments.thread
        weights = as_operand(load_operand_a(stored, thread, transpose=False), dtype)
        tile = shared.tile(slot, dtype, transposed=True)
        warpgroup.fence()
        # Two MMAs: ptxas refuses one of the full width in a kernel launched with 128 registers.
        for part, registers in enumerate(_halves(output)):
            at = (2 * self.half + part, 0)
            values = cute.local_tile(tile, (self.width // 2, config.tile_tokens), at)
            mma = Wgmma(values, b_major=OperandMajorMode.MN)
            for step in range(weights.shape[2]):
                mma.issue(registers, weights[None, None, step], step, accumulate=True)
        warpgroup.commit_group()
        warpgroup.wait_group(0)
        self.ring.release(slot)


class WideDecode(TmaDecode):
    @cute.jit
    def __call__(self, operands: Operands, settings: Settings, stream: cuda.CUstream) -> None:
        args = make_arguments(self.config, operands, settings)
        self.wide_attention(args, self.make_descriptors(args)).launch(
            grid=(settings.row_tiles, 1, settings.shares),
            block=((_PRODUCER + 1) * CONSUMER_THREADS, 1, 1),
            smem=self.config.shared_bytes,
            min_blocks_per_mp=1,
            use_pdl=operands.pdl,
            stream=stream,
        )
        lanes = cutlass.min(args.seq_lens.shape[0], MERGE_LANES)
        self.wide_merge(args).launch(
            grid=(settings.row_tiles, self.config.value_width // CHUNK_COLUMNS, lanes),
            block=(CONSUMER_THREADS, 1, 1),
            use_pdl=operands.pdl,
            stream=stream,
        )

    @cute.kernel
    def wide_attention(self, args: Arguments, descriptors: Any) -> None:
        config = self.config
        shared = SharedMemory(config)
        ring, relay = (Ring(shared.barriers, config.slots, relay) for relay in (False, True))
        role = warp_index() >> 2
        if cute.arch.thread_idx()[0] == _PRODUCER * CONSUMER_THREADS:
            ring.init_barriers(self.producer_arrivals, 2 * CONSUMER_WARPS)
            for slot in cutlass.range_constexpr(config.slots):
                init_barrier(relay.full(slot), CONSUMER_THREADS)
            self.set_up(descriptors)
        if role == _SCORER:
            QueryRows(config, args, shared).number()
        prefetch_tables(args)
        cute.arch.sync_threads()
        wait_for_previous_kernel()

        if role == _PRODUCER:
            cute.arch.setmaxregister_decrease(40)
            if warp_index() == _PRODUCER * CONSUMER_WARPS:
                self.produce(args, self.make_loader(args, descriptors, shared, ring))
        elif role == _SCORER:
            cute.arch.setmaxregister_decrease(120)
            Scorer(self, args, shared).run()
        else:
            cute.arch.setmaxregister_increase(176)
            Accumulator(config, args, shared, role - 1).run()

    @cute.kernel
    def wide_merge(self, args: Arguments) -> None:
        wait_for_previous_kernel()
        WideMerger(self.config, args).run()
