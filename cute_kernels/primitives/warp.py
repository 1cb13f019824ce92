"""Reductions and scans across the lanes of a warp."""

from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Uint32

from cute_kernels.primitives.numeric import select
from cute_kernels.primitives.ptx import ptx


def fresh_thread_index() -> Int32:
    """Read afresh at each call, so that what derives from it is not hoisted into live registers."""
    return ptx("mov.u32 $0, %tid.x;", Int32, pure=False)


def warp_index() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)


def reduce_lanes(value: Any, op: Callable[[Any, Any], Any], lanes: int = 32, step: int = 1) -> Any:
    """Combine each group of `lanes` lanes that lie `step` apart. All of them get the result."""
    for level in range(lanes.bit_length() - 1):
        value = op(value, cute.arch.shuffle_sync_bfly(value, step << level))
    return value


def reduce_scatter(values: list[Any], op: Callable[[Any, Any], Any], lanes: int, step: int) -> Any:
    """Reduce several values over such a group. Its i-th lane gets result i % len(values)."""
    lane = cute.arch.lane_idx()
    while len(values) > 1:
        # Each lane keeps half of its values and sends the other half to its partner.
        odd = lane & step != 0
        values = [
            op(select(odd, b, a), cute.arch.shuffle_sync_bfly(select(odd, a, b), step))
            for a, b in zip(values[::2], values[1::2], strict=True)
        ]
        lanes, step = lanes // 2, step * 2
    return reduce_lanes(values[0], op, lanes, step)


def transpose_quad(words: cute.Tensor) -> None:
    """In each four lanes, lane i's word j trades places with lane j's word i."""
    for distance, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        upper = cute.arch.lane_idx() & distance != 0
        for low, high in pairs:
            given = cute.arch.shuffle_sync_bfly(select(upper, words[low], words[high]), distance)
            words[low], words[high] = (
                select(upper, given, words[low]),
                select(upper, words[high], given),
            )


def first_lane(condition: Any) -> tuple[Int32, Any]:
    """The lowest lane where the condition holds, and whether that is this one."""
    lanes = Int32(cute.arch.vote_ballot_sync(condition))
    lowest = lanes & -lanes
    return Int32(cute.arch.popc(lowest - 1)), lowest == Int32(1) << cute.arch.lane_idx()


def sum_lanes(value: Int32) -> Int32:
    return Int32(cute.arch.warp_redux_sync(value, "add"))


def count_lanes(condition: Any) -> Int32:
    return Int32(cute.arch.popc(Uint32(cute.arch.vote_ballot_sync(condition))))


def inclusive_sum(value: Any, lanes: int = 32) -> Any:
    """A running sum over each group of `lanes` adjacent lanes."""
    lane = cute.arch.lane_idx() & (lanes - 1)
    for distance in (1 << level for level in range(lanes.bit_length() - 1)):
        below = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value = select(lane >= distance, value + below, value)
    return value
