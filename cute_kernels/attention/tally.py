"""How much work a batch holds, counted on the device from the real lengths."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.request import Request, read_request
from cute_kernels.primitives.numeric import divide_up, select
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import count_lanes, inclusive_sum, sum_lanes, warp_index


def _find_lane(units: Int32, unit: Int32) -> tuple[Int32, Int32]:
    """With the lanes' units laid end to end: the lane that holds `unit`, and its first unit."""
    passed = inclusive_sum(units) <= unit
    return count_lanes(passed), sum_lanes(select(passed, units, 0))


class Tally(TraceObject):
    """A unit of work is a tile, or a split of fixed size.

    Every thread of the block makes it. `scratch` is shared memory, with a word for each warp.
    """

    def __init__(
        self, config: AttentionConfig, args: Arguments, scratch: cute.Tensor, warps: int
    ) -> None:
        self.config, self.args, self.warps = config, args, warps
        self.batch = args.seq_lens.shape[0]
        self.counts = self._count(scratch)

    def gap(self) -> Int32:
        """Idle units before each request, which stand for the time that its start and end take.

        None where requests are fewer than shares: equal ones would no longer divide evenly.
        """
        units = 0 if self.config.fixed_splits else 2 if self.config.wide else 1
        return select(self.batch >= self.args.settings.shares, Int32(units), 0)

    def units(self, request: Request) -> Int32:
        """At least one, so that some block writes an empty request's zeros."""
        units = request.tiles
        if self.config.fixed_splits:
            units = divide_up(units, self.args.settings.split_tiles)
        return cutlass.max(units, 1)

    def by_lane(self, first_request: Int32, stop: Int32) -> Int32:
        """The units of 32 requests, with their gaps."""
        index = first_request + cute.arch.lane_idx()
        request = read_request(self.config, self.args, cutlass.min(index, self.batch - 1))
        return select(index < stop, self.gap() + self.units(request), 0)

    def _stripe(self) -> Int32:
        return 32 * divide_up(self.batch, 32 * self.warps)

    @cute.jit
    def _count(self, scratch: cute.Tensor) -> Int32:
        """Lane i's request, or past 32 requests its stripe of them, which warp i counts."""
        first = select(self.batch > 32, warp_index() * self._stripe(), 0)
        stop = cutlass.min(first + self._stripe(), self.batch)
        units = self.by_lane(first, stop)
        if self.batch > 32:
            for more in cutlass.range(first + 32, stop, 96, unroll=1):
                for step in cutlass.range_constexpr(0, 96, 32):
                    units += self.by_lane(more + step, stop)
            lane, own = cute.arch.lane_idx(), sum_lanes(units)
            if lane == 0:
                scratch[warp_index()] = own
            cute.arch.sync_threads()
            units = select(lane < self.warps, scratch[cutlass.min(lane, self.warps - 1)], 0)
        return units

    @cute.jit
    def find_request(self, unit: Int32) -> tuple[Int32, Int32]:
        """The request that holds `unit`, and its first unit after its gap."""
        first, before = _find_lane(self.counts, unit)
        if self.batch > 32:
            first *= self._stripe()
            units = self.by_lane(first, self.batch)
            after = before + sum_lanes(units)
            while (after <= unit) & (first + 32 < self.batch):
                first += 32
                before = after
                units = self.by_lane(first, self.batch)
                after += sum_lanes(units)
            lane, skipped = _find_lane(units, unit - before)
            first, before = first + lane, before + skipped
        return first, before + self.gap()
