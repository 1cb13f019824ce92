"""Back-tracing, parallel over time.

Parent maps compose. So each segment of time is first reduced to one map, a scan over those maps
finds every beam's slot at every segment's end, and then all segments are traced at once.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint8

from cute_kernels.beams.arguments import NONE, Arguments, beam_length, scratch_of
from cute_kernels.beams.config import MAX_BEAMS, SEGMENT, GatherTreeConfig
from cute_kernels.primitives.numeric import divide, divide_up, in_range, select
from cute_kernels.primitives.tensors import is_given
from cute_kernels.primitives.tracing import TraceObject

TILE_THREADS = MAX_BEAMS


def _widen(byte: Uint8) -> Int32:
    """Masked, because the DSL sign-extends a byte that was loaded from a tensor."""
    return Int32(byte) & 0xFF


def tile_steps(config: GatherTreeConfig) -> int:
    return TILE_THREADS // config.slots * SEGMENT


def scan_ranges(config: GatherTreeConfig) -> int:
    return min(1024 // config.slots, 32)


def trace_length(config: GatherTreeConfig, args: Arguments, request: Int32, beam: Int32) -> Int32:
    """With a pool a beam starts at its own end; without, at the end of the request's longest."""
    last = args.ids.shape[1] - 1
    longest = Int32(0)
    for first in range(0, config.slots, 32):
        other = cutlass.min(first + cute.arch.lane_idx(), last)
        longest = cutlass.max(longest, beam_length(args, request, other))
    longest = Int32(cute.arch.warp_redux_sync(longest, "max"))
    return select(
        is_given(args.pool_sizes), beam_length(args, request, cutlass.min(beam, last)), longest
    )


class TimeTile(TraceObject):
    """A block's stretch of one request, for all beams. A thread walks one (beam, segment)."""

    def __init__(self, config: GatherTreeConfig, args: Arguments) -> None:
        self.config, self.args = config, args
        _, self.beams, self.steps = args.ids.shape
        self.thread, self.size = cute.arch.thread_idx()[0], tile_steps(config)
        tiles, block = divide_up(self.steps, self.size), cute.arch.block_idx()[0]
        self.request = divide(block, tiles)
        self.origin = (block - self.request * tiles) * self.size
        self.beam, self.local = self.thread & (config.slots - 1), divide(self.thread, config.slots)
        self.first_step = self.origin + self.local * SEGMENT
        self.segment = divide(self.first_step, SEGMENT)
        self.active = (self.beam < self.beams) & (self.first_step < self.steps)
        self.scratch = scratch_of(args, self.request)

    def _allocate(self) -> cute.Tensor:
        """(slot, step). A segment is padded by a word, so walkers fall on different banks."""
        slots, pitch = self.config.slots, SEGMENT + 1
        layout = cute.make_layout(
            (slots, (SEGMENT, self.size // SEGMENT)), stride=(pitch, (1, pitch * slots))
        )
        return cute.make_tensor(cute.arch.alloc_smem(Int32, cute.cosize(layout)), layout)

    def _place(self, turn: int) -> tuple[Int32, Int32]:
        """The (slot, step) that this thread moves in a turn. A warp takes adjacent steps."""
        index = self.thread + turn * TILE_THREADS
        return divide(index, self.size), index & (self.size - 1)

    def _stage(self, *sources: cute.Tensor) -> list[cute.Tensor]:
        tiles = [self._allocate() for _ in sources]
        places = [self._place(turn) for turn in range(SEGMENT)]
        inside = [
            (cutlass.min(slot, self.beams - 1), cutlass.min(self.origin + step, self.steps - 1))
            for slot, step in places
        ]
        loaded = [[source[self.request, None, None][at] for at in inside] for source in sources]
        for tile, values in zip(tiles, loaded, strict=True):
            for place, value in zip(places, values, strict=True):
                tile[place] = value
        cute.arch.sync_threads()
        return tiles

    def _at(self, tile: cute.Tensor, slot: Int32, step: int) -> Int32:
        return tile[slot & (self.config.slots - 1), (step, self.local)]

    def _walk(self, parents: cute.Tensor, slot: Int32, length: Int32) -> list[Int32]:
        """The slot before the segment, then the slot at each step. Steps from `length` on wait."""
        slots = [slot]
        for step in reversed(range(SEGMENT)):
            parent = self._at(parents, slot, step)
            moved = select(in_range(parent, self.beams) & (slot != NONE), parent, NONE)
            slot = select(self.first_step + step < length, moved, slot)
            slots.insert(0, slot)
        return slots

    @cute.jit
    def summarise(self) -> None:
        length = trace_length(self.config, self.args, self.request, self.beam)
        (parents,) = self._stage(self.args.parents)
        exits, tail_exit = self.scratch.exits, self.scratch.tail_exit
        whole = self._walk(parents, self.beam, self.first_step + SEGMENT)[0]
        partial = self._walk(parents, self.beam, length)[0]
        if self.active:
            exits[self.beam, self.segment] = Uint8(whole)
            if self.segment == divide(cutlass.max(length - 1, 0), SEGMENT):
                tail_exit[self.beam] = Uint8(partial)

    @cute.jit
    def emit(self) -> None:
        args, scratch = self.args, self.scratch
        length = trace_length(self.config, args, self.request, self.beam)
        end, prompt, slot, rank = args.end_ids[self.request], Int32(1), self.beam, Int32(NONE)
        if self.active:
            rank = _widen(scratch.rank[self.beam])
            if self.first_step + SEGMENT < length:
                slot = _widen(scratch.entries[self.beam, self.segment])
            if is_given(args.prompt_lengths):
                prompt = args.prompt_lengths[self.request, self.beam]
        ranks = cute.make_tensor(cute.arch.alloc_smem(Int32, TILE_THREADS), TILE_THREADS)
        ranks[self.thread] = rank
        parents, ids = self._stage(args.parents, args.ids)

        slots = self._walk(parents, slot, length)[1:]
        tokens = [select(slots[i] == NONE, end, self._at(ids, slots[i], i)) for i in range(SEGMENT)]
        cute.arch.sync_threads()
        cut = self.steps
        for step in cutlass.range_constexpr(SEGMENT - 1, -1, -1):
            ids[self.beam, (step, self.local)] = tokens[step]
            position = self.first_step + step
            cut = select(
                (tokens[step] == end) & (position >= cutlass.max(prompt, 1)), position, cut
            )
        if (rank != NONE) & (cut < length) & ~is_given(args.pool_sizes):
            cute.arch.atomic_min(scratch.cut.iterator + rank, cut)
        cute.arch.sync_threads()

        out = args.out_ids[self.request, None, None]
        for turn in cutlass.range_constexpr(SEGMENT):
            beam, local_step = self._place(turn)
            if (ranks[beam] != NONE) & (self.origin + local_step < self.steps):
                out[ranks[beam], self.origin + local_step] = ids[beam, local_step]


class Scan(TraceObject):
    """Finds one request's `entries`. A thread takes one (slot, range of segments)."""

    def __init__(self, config: GatherTreeConfig, args: Arguments, request: Int32) -> None:
        thread, self.ranges = cute.arch.thread_idx()[0], scan_ranges(config)
        self.beam, self.range = thread & (config.slots - 1), divide(thread, config.slots)
        self.active = self.beam < args.ids.shape[1]
        self.scratch = scratch_of(args, request)
        self.segments = self.scratch.exits.shape[1]
        self.range_size = cutlass.max(divide_up(self.segments, self.ranges), 1)
        length = trace_length(config, args, request, self.beam)
        self.start_segment = divide(cutlass.max(length - 1, 0), SEGMENT)
        layout = cute.make_layout((config.slots, self.ranges))
        self.range_exits, self.range_entries = (
            cute.make_tensor(cute.arch.alloc_smem(Int32, cute.size(layout)), layout)
            for _ in range(2)
        )

    @cute.jit
    def _walk(self, slot: Int32, first: Int32, stop: Int32, record: cutlass.Constexpr) -> Int32:
        exits, entries = self.scratch.exits, self.scratch.entries
        for back in cutlass.range(stop - first, unroll=1):
            segment = stop - 1 - back
            if cutlass.const_expr(record):
                entries[self.beam, segment] = Uint8(slot)
            if slot != NONE:
                slot = _widen(exits[slot, segment])
        return slot

    @cute.jit
    def run(self) -> None:
        first = self.range * self.range_size
        stop = cutlass.min(first + self.range_size, self.segments)
        start_range = divide(self.start_segment, self.range_size)
        starts_here = self.active & (self.range == start_range) & (self.start_segment > 0)
        slot = Int32(NONE)
        if self.active:
            self.range_exits[self.beam, self.range] = self._walk(self.beam, first, stop, False)
        if starts_here:
            slot = self._walk(
                _widen(self.scratch.tail_exit[self.beam]), first, self.start_segment, True
            )
        cute.arch.sync_threads()
        if starts_here:
            for back in cutlass.range(start_range, unroll=1):
                self.range_entries[self.beam, start_range - 1 - back] = slot
                if slot != NONE:
                    slot = self.range_exits[slot, start_range - 1 - back]
        cute.arch.sync_threads()
        if self.active & (self.range < start_range):
            self._walk(self.range_entries[self.beam, self.range], first, stop, True)
