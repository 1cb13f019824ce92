"""Split KV, planned on the device from the real lengths.

All requests' tiles are laid end to end and cut into equal shares. The grid is (row tile, KV head,
share), so every head is cut at the same tokens: in NHD, neighbouring heads must be read together
to use whole DRAM bursts. Each block works out its share for itself.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.request import Request, read_request
from cute_kernels.attention.tally import Tally
from cute_kernels.primitives.numeric import divide, divide_up, select
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.warp import sum_lanes

# A cut takes as long as reading this many tokens.
_CUT_TOKENS = 256


def _least_share(config: AttentionConfig, tiles: Int32) -> Int32:
    """For a request of this many tiles. Smaller pieces take longer to merge than they save.

    n pieces cost tiles / n reads and n merges, which is least where the two are equal.
    """
    most = _CUT_TOKENS // config.tile_tokens
    read_bytes = config.tile_bytes * (1 if config.latent else 2)
    merges_per_read = 32 if config.wide else read_bytes / config.partial_bytes
    share = 1 + sum(Int32(tiles > int(size * size * merges_per_read)) for size in range(1, most))
    return select(tiles <= most, tiles, share)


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
    """Where the batch is cut."""

    def __init__(self, tally: Tally) -> None:
        self.config, self.args, self.tally = tally.config, tally.args, tally
        self.total = sum_lanes(tally.counts)
        self.quota = divide_up(self.total, self.args.settings.shares)
        if not self.config.fixed_splits:
            least = _least_share(self.config, divide_up(self.total, tally.batch))
            self.quota = cutlass.max(self.quota, least)

    def pieces(self, base: Int32, units: Int32, unit: Int32) -> Pieces:
        """Of the request that has `units` from `base` on, as seen from the piece with `unit`."""
        if self.config.fixed_splits:
            return Pieces(unit - base, units, base, base)
        first, mine, last = (divide(at, self.quota) for at in (base, unit, base + units - 1))
        # A share holds at most one first piece and one later piece: two slots.
        return Pieces(mine - first, last - first + 1, self.args.settings.shares + first, first)


class Schedule(Cuts):
    """Yields this block's segments. Each role makes its own: a shared one would be spilled."""

    def __init__(self, tally: Tally) -> None:
        super().__init__(tally)
        begin = cute.arch.block_idx()[2] * self.quota
        self.end = cutlass.min(begin + self.quota, self.total)
        self.cursor = cute.make_rmem_tensor(3, Int32)
        self._move_to(begin, *tally.find_request(cutlass.min(begin, self.total - 1)))

    def _move_to(self, unit: Int32, request: Int32, request_unit: Int32) -> None:
        for field, value in enumerate((cutlass.max(unit, request_unit), request, request_unit)):
            self.cursor[field] = cute.arch.make_warp_uniform(value)  # which saves registers

    def has_work(self) -> Boolean:
        return self.cursor[0] < self.end

    @cute.jit
    def next_segment(self) -> Segment:
        settings = self.args.settings
        unit, index, base = self.cursor[0], self.cursor[1], self.cursor[2]
        request = read_request(self.config, self.args, index)
        units = self.tally.units(request)
        stop, tiles_per_unit = cutlass.min(self.end, base + units), 1
        if const_expr(self.config.fixed_splits):
            stop, tiles_per_unit = unit + 1, settings.split_tiles
        pieces = self.pieces(base, units, unit)
        finished = stop == base + units
        self._move_to(
            stop,
            select(finished, index + 1, index),
            select(finished, stop + self.tally.gap(), base),
        )
        stop_tile = cutlass.min((stop - base) * tiles_per_unit, request.tiles)
        if const_expr(self.config.mode == "ragged"):
            first_row = cute.arch.block_idx()[0] * self.config.rows
            stop_tile = select(first_row < request.queries * settings.group, stop_tile, 0)
        return Segment(request, (unit - base) * tiles_per_unit, stop_tile, pieces)
