"""The warp-specialised body that every attention kernel shares.

Producer warps fill a ring with K and V tiles in turn, and consumer warpgroups empty it. A
kernel supplies the two things that differ by architecture: a `Loader` and its `Products`.
"""

from typing import Any, Protocol

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from cute_kernels.attention.append import KEY, VALUE, NewToken
from cute_kernels.attention.arguments import Arguments, make_arguments
from cute_kernels.attention.config import CONSUMER_WARPS, AttentionConfig
from cute_kernels.attention.fragments import Fragments
from cute_kernels.attention.logits import Logits
from cute_kernels.attention.lookahead import Lookahead
from cute_kernels.attention.merge import Merger
from cute_kernels.attention.output import Output
from cute_kernels.attention.paging import prefetch_tables, warm_page_table
from cute_kernels.attention.query import QueryRows
from cute_kernels.attention.request import Request, Tile, locate_tile
from cute_kernels.attention.roles import sync_consumers
from cute_kernels.attention.schedule import Schedule, Segment
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.signature import Operands, Settings
from cute_kernels.attention.softmax import OnlineSoftmax
from cute_kernels.attention.tally import Tally
from cute_kernels.primitives.sync import Ring, keep_alive, wait_for_previous_kernel
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import warp_index


class Loader(Protocol):
    def load(self, segment: Segment) -> None:
        """Fill the ring with the K and the V of each tile."""


class Products(Protocol):
    def scores(self, slot: Int32) -> cute.Tensor:
        """K Qᵀ, complete on return."""

    def store_weights(self, weights: cute.Tensor) -> None: ...

    def accumulate(self, slot: Int32, output: cute.Tensor, factors: list[Float32]) -> None:
        """Scale each row by its factor and add Vᵀ Pᵀ, complete on return."""


class Decode:
    producer_warps: int
    producer_arrivals: int

    def __init__(self, config: AttentionConfig) -> None:
        self.config = config
        # Two groups with MLA's wide output need the registers of a producer warpgroup.
        self.moves_registers = config.row_tiles_per_block > 1
        producer_warps = CONSUMER_WARPS if self.moves_registers else self.producer_warps
        self.warps = config.groups * CONSUMER_WARPS + producer_warps

    def make_descriptors(self, args: Arguments) -> Any:
        """Whatever the loader needs from the host."""
        return None

    def set_up(self, descriptors: Any) -> None:
        """Run by one thread, after it has initialised the barriers."""

    def make_loader(
        self, args: Arguments, descriptors: Any, shared: SharedMemory, ring: Ring
    ) -> Loader:
        raise NotImplementedError

    def make_products(self, fragments: Fragments, shared: SharedMemory) -> Products:
        raise NotImplementedError

    def clear_unseen_values(self, shared: SharedMemory, slot: Int32, tile: Tile) -> None:
        """0 * NaN is NaN, so a loader that brings whole pages has their unused rows cleared."""

    def publish_operands(self) -> None:
        """Make the consumers' writes to shared memory visible to each other's MMAs."""
        sync_consumers(self.config)

    @cute.jit
    def __call__(self, operands: Operands, settings: Settings, stream: cuda.CUstream) -> None:
        args = make_arguments(self.config, operands, settings)
        config = self.config
        row_blocks = settings.row_tiles // config.row_tiles_per_block
        self.attention(args, self.make_descriptors(args)).launch(
            grid=(row_blocks, args.k_cache.shape[2] // config.heads_per_block, settings.shares),
            block=(32 * self.warps, 1, 1),
            smem=self.config.shared_bytes,
            min_blocks_per_mp=self.config.blocks_per_sm,
            preferred_smem_carveout=100,  # left out, the DSL asks a GPU, and there may be none
            use_pdl=operands.pdl,
            stream=stream,
        )

    @cute.kernel
    def attention(self, args: Arguments, descriptors: Any) -> None:
        shared = SharedMemory(self.config)
        ring = Ring(shared.barriers, self.config.slots)
        consumer_warps = CONSUMER_WARPS * self.config.groups
        if cute.arch.thread_idx()[0] == 32 * consumer_warps:
            ring.init_barriers(self.producer_arrivals, consumer_warps)
            self.set_up(descriptors)
        if warp_index() < consumer_warps:
            QueryRows(self.config, args, shared).number()
        prefetch_tables(args)
        cute.arch.sync_threads()
        if warp_index() < consumer_warps:
            Lookahead(self.config, args, shared).for_first_request()
        tally = self.begin(args, shared)

        if warp_index() >= consumer_warps:
            if const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(40)
            if warp_index() < consumer_warps + self.producer_warps:
                self.produce(Schedule(tally), self.make_loader(args, descriptors, shared, ring))
        else:
            if const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(232)
            Consumer(self, args, shared, ring, Schedule(tally)).run()

    def begin(self, args: Arguments, shared: SharedMemory) -> Tally:
        wait_for_previous_kernel()
        guessed_page = warm_page_table(args)
        tally = Tally(self.config, args, shared.tally, self.warps)
        keep_alive(guessed_page, shared.flag.iterator + 1)
        return tally

    @cute.jit
    def produce(self, schedule: Schedule, loader: Loader) -> None:
        while schedule.has_work():
            segment = schedule.next_segment()
            loader.load(segment)


class Consumer(TraceObject):
    def __init__(
        self, kernel: Decode, args: Arguments, shared: SharedMemory, ring: Ring, schedule: Schedule
    ) -> None:
        config = kernel.config
        fragments = Fragments(config)
        self.kernel, self.config, self.args = kernel, config, args
        self.shared, self.ring, self.schedule = shared, ring, schedule
        self.logits = Logits(config, args, fragments, shared)
        self.softmax = OnlineSoftmax(config, fragments, shared)
        self.output = Output(config, args, shared, self.softmax)
        if config.mode == "append":
            self.new_token = NewToken(config, args, shared)

    @cute.jit
    def run(self) -> None:
        QueryRows(self.config, self.args, self.shared).load_sinks()
        self.output.load_scale()
        while self.schedule.has_work():
            self._attend_segment(self.schedule.next_segment())
        if const_expr(self.config.mode == "ragged"):
            self.output.clear_padding_rows()

    @cute.jit
    def _attend_segment(self, segment: Segment) -> None:
        request = segment.request
        lookahead = Lookahead(self.config, self.args, self.shared)
        lookahead.wait()
        rows = QueryRows(self.config, self.args, self.shared)
        if const_expr(self.config.mode == "append"):
            self.new_token.take(segment)
            rows.convert_in_place()
        else:
            rows.stage(request)
        lookahead.for_next_request(request, self.schedule.has_work())
        self.softmax.reset()
        # Made anew for each segment, so that its addresses hold no registers during a merge.
        products = self.kernel.make_products(Fragments(self.config), self.shared)
        self.kernel.publish_operands()
        for number in cutlass.range(segment.first_tile, segment.stop_tile, unroll=1):
            self._attend_tile(products, request, number)
        self.softmax.finish()
        if Merger(self.config, self.args, self.shared, self.softmax).merge(segment.pieces):
            self.output.write(request)

    @cute.jit
    def _attend_tile(self, products: Products, request: Request, number: Int32) -> None:
        tile = locate_tile(self.config, self.args, request, number)
        slot = self.ring.next_full()
        if const_expr(self.config.mode == "append"):
            if number == request.tiles - 1:
                self.new_token.patch_tile(KEY, slot, request.length - 1 - tile.origin)
                self.kernel.publish_operands()
        scores = products.scores(slot)
        if const_expr(not self.config.latent):
            self.ring.release(slot)

        self.logits.from_scores(scores, request, tile)
        factors = self.softmax.absorb(scores)
        products.store_weights(scores)

        if const_expr(not self.config.latent):
            slot = self.ring.next_full()
        self.kernel.clear_unseen_values(self.shared, slot, tile)
        if const_expr(self.config.mode == "append"):
            if number == request.tiles - 1:
                self.new_token.patch_tile(VALUE, slot, request.length - 1 - tile.origin)
        self.kernel.publish_operands()
        products.accumulate(slot, self.softmax.output, factors)
        self.ring.release(slot)
