"""Rotary position embedding of the fused QKV projection, an element at a time."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.request import Request
from cute_kernels.primitives.numeric import clamp, fma, multiply, select
from cute_kernels.primitives.tensors import is_given


@cute.jit
def rope_position(args: Arguments, request: Request) -> Int32:
    position, positions = request.length - 1, args.positions
    if is_given(positions):
        low, high = positions[request.index, 0], positions[request.index, positions.shape[1] - 1]
        past_int32 = (low < 0) | ((positions.shape[1] == 2) & (high != 0))
        position = select(high < 0, Int32(0), select(past_int32, Int32(2**31 - 1), low))
    return clamp(position, 0, args.rope.shape[0] - 1)


class RotatedElement:
    """Loads on construction and computes in `value`, so that many loads can be in flight."""

    def __init__(self, args: Arguments, head: cute.Tensor, position: Int32, channel: Int32) -> None:
        pairs = args.rope.shape[1]
        interleaved = args.settings.interleaved_rope != 0
        self.is_second = select(interleaved, channel & 1, Int32(channel >= pairs)) != 0
        self.is_rotated = channel < 2 * pairs
        pair = select(interleaved, channel >> 1, select(self.is_second, channel - pairs, channel))
        distance = select(interleaved, Int32(1), pairs)
        partner = select(self.is_second, channel - distance, channel + distance)
        last = head.shape[0] - 1
        self.own = head[cutlass.min(channel, last)]
        self.partner = head[cutlass.min(partner, last)]
        self.cos, self.sin = _read_angle(args.rope, position, pair, self.is_rotated)

    def value(self) -> Float32:
        own, sin = self.own.to(Float32), self.sin.to(Float32)
        turned = multiply(self.partner.to(Float32), select(self.is_second, sin, -sin))
        return select(self.is_rotated, fma(own, self.cos.to(Float32), turned), own)


@cute.jit
def _read_angle(
    table: cute.Tensor, position: Int32, pair: Int32, wanted: cutlass.Boolean
) -> tuple[cutlass.Numeric, cutlass.Numeric]:
    cos, sin = table.element_type(1.0), table.element_type(0.0)
    if wanted:
        cos, sin = table[position, pair, 0], table[position, pair, 1]
    return cos, sin
