"""Rotary position embedding of the fused QKV projection."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.request import Request
from cute_kernels.primitives.numeric import clamp, fma, multiply, select
from cute_kernels.primitives.tensors import is_given
from cute_kernels.primitives.tracing import TraceObject


@cute.jit
def rope_position(args: Arguments, request: Request) -> Int32:
    position, positions = request.length - 1, args.positions
    if is_given(positions):
        low, high = positions[request.index, 0], positions[request.index, positions.shape[1] - 1]
        past_int32 = (low < 0) | ((positions.shape[1] == 2) & (high != 0))
        position = select(high < 0, Int32(0), select(past_int32, Int32(2**31 - 1), low))
    return clamp(position, 0, args.rope.shape[0] - 1)


class Rotation(TraceObject):
    """What one channel undergoes, in every head."""

    def __init__(self, args: Arguments, position: Int32, channel: Int32) -> None:
        pairs, last = args.rope.shape[1], args.q.shape[3] - 1
        interleaved = args.settings.interleaved_rope != 0
        is_second = select(interleaved, channel & 1, Int32(channel >= pairs)) != 0
        self.is_rotated = channel < 2 * pairs
        pair = select(interleaved, channel >> 1, select(is_second, channel - pairs, channel))
        distance = select(interleaved, Int32(1), pairs)
        partner = select(is_second, channel - distance, channel + distance)
        self.own, self.partner = cutlass.min(channel, last), cutlass.min(partner, last)
        cos, sin = (x.to(Float32) for x in _read_angle(args.rope, position, pair, self.is_rotated))
        self.cos, self.sin = cos, select(is_second, sin, -sin)

    def of(self, head: cute.Tensor) -> Float32:
        own, partner = head[self.own].to(Float32), head[self.partner].to(Float32)
        return select(self.is_rotated, fma(own, self.cos, multiply(partner, self.sin)), own)


@cute.jit
def _read_angle(
    table: cute.Tensor, position: Int32, pair: Int32, wanted: cutlass.Boolean
) -> tuple[cutlass.Numeric, cutlass.Numeric]:
    cos, sin = table.element_type(1.0), table.element_type(0.0)
    if wanted:
        cos, sin = table[position, pair, 0], table[position, pair, 1]
    return cos, sin
