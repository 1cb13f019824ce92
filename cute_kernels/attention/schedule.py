"""Split KV, planned on the device from the real lengths.

All requests' tiles are laid end to end and cut into equal shares. The grid is (row tile, KV head,
share), so every head is cut at the same tokens: in NHD, neighbouring heads must be read together
to use whole DRAM bursts. Each warp works out its block's share for itself.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.request import Request, read_request
from cute_kernels.primitives.numeric import divide, divide_up, select
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import count_lanes, inclusive_sum, sum_lanes

# Below this, merging one more piece of a request takes longer than reading it.
MIN_SHARE_TOKENS = 256


class Pieces(NamedTuple):
    """The parts into which a request is cut, and the workspace slots of their partial results."""

    mine: Int32
    total: Int32
    first_slot: Int32
    slot_base: Int32  # piece i > 0 has slot `slot_base + i`

    def slot(self, piece: Int32) -> Int32:
        return select(piece == 0, self.first_slot, self.slot_base + piece)


class Segment(NamedTuple):
    """A run of one request's tiles."""

    request: Request
    first_tile: Int32
    stop_tile: Int32
    pieces: Pieces


class Cuts(TraceObject):
    """Where the batch is cut. A unit of work is a tile, or a split of fixed size."""

    def __init__(self, config: AttentionConfig, args: Arguments) -> None:
        self.config = config
        self.args = args
        self.total = self._total_units()
        self.quota = divide_up(self.total, args.settings.shares)
        if not config.fixed_splits:
            mean = divide_up(self.total, args.seq_lens.shape[0])
            least = cutlass.min(mean, MIN_SHARE_TOKENS // config.tile_tokens)
            self.quota = cutlass.max(self.quota, least)

    def pieces(self, base: Int32, units: Int32, unit: Int32) -> Pieces:
        """Of the request that has `units` from `base` on, as seen from the piece with `unit`."""
        if self.config.fixed_splits:
            return Pieces(unit - base, units, base, base)
        first, mine, last = (divide(at, self.quota) for at in (base, unit, base + units - 1))
        # A share holds at most one first piece and one later piece: two slots.
        return Pieces(mine - first, last - first + 1, self.args.settings.shares + first, first)

    def _units(self, request: Request) -> Int32:
        """At least one, so that some block writes an empty request's zeros."""
        units = request.tiles
        if self.config.fixed_splits:
            units = divide_up(units, self.args.settings.split_tiles)
        return cutlass.max(units, 1)

    def units_by_lane(self, first_request: Int32) -> Int32:
        batch = self.args.seq_lens.shape[0]
        index = first_request + cute.arch.lane_idx()
        request = read_request(self.config, self.args, cutlass.min(index, batch - 1))
        return select(index < batch, self._units(request), 0)

    @cute.jit
    def _total_units(self) -> Int32:
        units = self.units_by_lane(Int32(0))
        for first in cutlass.range(32, self.args.seq_lens.shape[0], 128, unroll=1):
            for step in cutlass.range_constexpr(0, 128, 32):
                units += self.units_by_lane(first + step)
        return sum_lanes(units)


class Schedule(Cuts):
    """Yields this block's segments."""

    def __init__(self, config: AttentionConfig, args: Arguments) -> None:
        super().__init__(config, args)
        begin = cute.arch.block_idx()[2] * self.quota
        self.end = cutlass.min(begin + self.quota, self.total)
        self.cursor = cute.make_rmem_tensor(3, Int32)
        self._move_to(begin, *self._find_request(cutlass.min(begin, self.total - 1)))

    def _move_to(self, unit: Int32, request: Int32, request_unit: Int32) -> None:
        for field, value in enumerate((unit, request, request_unit)):
            self.cursor[field] = cute.arch.make_warp_uniform(value)  # which saves registers

    @cute.jit
    def _find_request(self, unit: Int32) -> tuple[Int32, Int32]:
        """The request that holds `unit`, and that request's first unit."""
        first, before = Int32(0), Int32(0)
        units = self.units_by_lane(first)
        ends, after = inclusive_sum(units), sum_lanes(units)
        if after <= unit:
            while (after <= unit) & (first + 32 < self.args.seq_lens.shape[0]):
                first += 32
                before = after
                units = self.units_by_lane(first)
                after += sum_lanes(units)
            ends = before + inclusive_sum(units)
        passed = ends <= unit
        return first + count_lanes(passed), before + sum_lanes(select(passed, units, 0))

    def has_work(self) -> Boolean:
        return self.cursor[0] < self.end

    @cute.jit
    def next_segment(self) -> Segment:
        settings = self.args.settings
        unit, index, base = self.cursor[0], self.cursor[1], self.cursor[2]
        request = read_request(self.config, self.args, index)
        units = self._units(request)
        stop, tiles_per_unit = cutlass.min(self.end, base + units), 1
        if const_expr(self.config.fixed_splits):
            stop, tiles_per_unit = unit + 1, settings.split_tiles
        pieces = self.pieces(base, units, unit)
        finished = stop == base + units
        self._move_to(stop, select(finished, index + 1, index), select(finished, stop, base))
        stop_tile = cutlass.min((stop - base) * tiles_per_unit, request.tiles)
        if const_expr(self.config.mode == "ragged"):
            first_row = cute.arch.block_idx()[0] * self.config.rows
            stop_tile = select(first_row < request.queries * settings.group, stop_tile, 0)
        return Segment(request, (unit - base) * tiles_per_unit, stop_tile, pieces)
