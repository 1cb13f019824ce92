"""The "hopper" MLA kernel for many heads, where the tensor cores are the limit.

The output of 64 query rows takes half of the SM's registers, and the work is split four ways: a TMA
producer, a warpgroup that scores a tile and takes its softmax, and two that each accumulate half of
the channels one tile behind it.
"""

from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import const_expr

from cute_kernels.attention.arguments import Arguments, make_arguments
from cute_kernels.attention.config import (
    CONSUMER_THREADS,
    CONSUMER_WARPS,
    TALLY_BYTES,
    AttentionConfig,
)
from cute_kernels.attention.lookahead import Lookahead
from cute_kernels.attention.paging import prefetch_tables
from cute_kernels.attention.query import QueryRows
from cute_kernels.attention.schedule import Schedule
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.signature import Operands, Settings
from cute_kernels.attention.tma import TmaDecode
from cute_kernels.attention.wide_merge import MERGE_THREADS, ROW_PARTS, WideMerger
from cute_kernels.attention.wide_scorer import Scorer
from cute_kernels.attention.wide_values import Fp8Accumulator, HalfAccumulator
from cute_kernels.primitives.sync import Ring, init_barrier, wait_for_previous_kernel
from cute_kernels.primitives.warp import warp_index

_SCORER, _PRODUCER = 0, 3  # the two warpgroups between them accumulate


class _Registers(NamedTuple):
    """For each thread. The four warpgroups' add up to 512."""

    producer: int
    scorer: int
    accumulator: int


class WideDecode(TmaDecode):
    def __init__(self, config: AttentionConfig) -> None:
        super().__init__(config)
        self.warps = (_PRODUCER + 1) * CONSUMER_WARPS
        self.registers = _Registers(32, 80, 200) if config.byte_cache else _Registers(40, 120, 176)

    @cute.jit
    def __call__(self, operands: Operands, settings: Settings, stream: cuda.CUstream) -> None:
        config = self.config
        args = make_arguments(config, operands, settings)
        self.wide_attention(args, self.make_descriptors(args)).launch(
            grid=(settings.row_tiles, 1, settings.shares),
            block=(32 * self.warps, 1, 1),
            cluster=(config.cluster, 1, 1) if const_expr(config.cluster > 1) else None,
            smem=config.shared_bytes,
            min_blocks_per_mp=1,
            use_pdl=operands.pdl,
            stream=stream,
        )
        self.wide_merge(args).launch(
            grid=(settings.group, ROW_PARTS, settings.queries),
            block=(MERGE_THREADS, 1, 1),
            smem=TALLY_BYTES,
            min_blocks_per_mp=2,
            preferred_smem_carveout=100,
            use_pdl=operands.pdl,
            stream=stream,
        )

    @cute.kernel
    def wide_attention(self, args: Arguments, descriptors: Any) -> None:
        config = self.config
        shared = SharedMemory(config)
        ring, relay = (
            Ring(shared.barriers, config.slots, relay, paired=config.cluster > 1)
            for relay in (False, True)
        )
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
        if const_expr(ring.paired):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        if role == _SCORER:
            Lookahead(config, args, shared).for_first_request()
        tally = self.begin(args, shared)

        if role == _PRODUCER:
            cute.arch.setmaxregister_decrease(self.registers.producer)
            if warp_index() == _PRODUCER * CONSUMER_WARPS:
                self.produce(Schedule(tally), self.make_loader(args, descriptors, shared, ring))
                ring.outlast_partner()
        elif role == _SCORER:
            cute.arch.setmaxregister_decrease(self.registers.scorer)
            Scorer(self, args, shared, ring, relay).run(Schedule(tally))
        else:
            cute.arch.setmaxregister_increase(self.registers.accumulator)
            accumulator = Fp8Accumulator if const_expr(config.byte_cache) else HalfAccumulator
            accumulator(config, args, shared, relay, role - 1).run(Schedule(tally))

    @cute.kernel
    def wide_merge(self, args: Arguments) -> None:
        wait_for_previous_kernel()
        WideMerger(self.config, args).run()
