"""Scalar arithmetic and conversions between storage types and fp32."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint8, Uint16, Uint32

from cute_kernels.primitives.ptx import ptx

LOG2_E = 1.4426950408889634
LOWEST_KEY = -(2**31)
# A softmax's first peak. Finite, so that a row of masked logits never computes inf - inf.
NOTHING_SEEN = -3.0e38
FP8 = cutlass.Float8E4M3FN
DTYPES = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": Float32,
    "float8_e4m3fn": FP8,
    "int8": cutlass.Int8,
}


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A branch-free choice. The result has `if_true`'s type."""
    kind = type(cutlass.as_numeric(if_true))
    return kind(cutlass.select_(condition, kind(if_true), kind(if_false)))


def clamp(value: Int32, low: Any, high: Any) -> Int32:
    return cutlass.max(cutlass.min(value, high), low)


def unsigned(value: Any) -> Uint32:
    """A bitcast, because `Uint32(extent)` of a tensor's extent still compares as signed."""
    return Uint32(value) if isinstance(value, int) else Int32(value).bitcast(Uint32)


def divide(numerator: Any, denominator: Any) -> Int32:
    """Floor division of non-negative integers, without the signed form's corrections."""
    return Int32(unsigned(numerator) // unsigned(denominator))


def divide_up(numerator: Any, denominator: Any) -> Int32:
    return divide(numerator + denominator - 1, denominator)


def in_range(index: Int32, count: Any) -> cutlass.Boolean:
    return unsigned(index) < unsigned(count)


def exp2(x: Float32) -> Float32:
    return ptx("ex2.approx.ftz.f32 $0, $1;", Float32, Float32(x))


def reciprocal_or_zero(x: Float32) -> Float32:
    return select(x == 0.0, Float32(0.0), cute.arch.rcp_approx(x))


def fma(a: Any, b: Any, c: Any) -> Float32:
    """Always fused, so that bits do not depend on what the compiler chose to contract."""
    return ptx("fma.rn.f32 $0, $1, $2, $3;", Float32, Float32(a), Float32(b), Float32(c))


def multiply(a: Any, b: Any) -> Float32:
    """Never fused into a following addition."""
    return ptx("mul.rn.f32 $0, $1, $2;", Float32, Float32(a), Float32(b))


def _flip_if_negative(bits: Int32) -> Int32:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def to_ordered(value: Float32) -> Int32:
    """An integer that compares as the float does. LOWEST_KEY lies below even -inf."""
    return _flip_if_negative(value.bitcast(Int32))


def from_ordered(key: Int32) -> Float32:
    return _flip_if_negative(key).bitcast(Float32)


def permute_bytes(low: Uint32, high: Any, selector: int) -> Uint32:
    return ptx(f"prmt.b32 $0, $1, $2, {selector};", Uint32, low, Uint32(high))


def pack_fp8(first: Float32, second: Float32) -> Uint16:
    """Round two values to FP8, saturating. Needs SM89."""
    return ptx("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", Uint16, first, second)


def unpack_fp8(pair: Uint16) -> tuple[Float32, Float32]:
    halves = _fp8_pair_to_fp16(pair)
    first, second = (
        Uint16(bits).bitcast(cutlass.Float16).to(Float32) for bits in (halves, halves >> 16)
    )
    return first, second


def _fp8_pair_to_fp16(pair: Uint16) -> Uint32:
    return ptx("cvt.rn.f16x2.e4m3x2 $0, $1;", Uint32, pair)


def widen_to_fp16(word: Uint32, dtype: Any, native_fp8: bool) -> tuple[Uint32, Uint32]:
    """Four 8-bit values as two words of two fp16 each, exactly."""
    if dtype is cutlass.Int8:
        # The bits 0x64xx are the fp16 number 1024 + xx.
        biased = word ^ Uint32(0x80808080)
        low, high = (
            ptx("sub.f16x2 $0, $1, $2;", Uint32, permute_bytes(biased, 0x64, s), Uint32(0x64806480))
            for s in (0x4140, 0x4342)
        )
    elif native_fp8:
        low, high = (
            ptx(
                f"{{.reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.rn.f16x2.e4m3x2 $0, {h};}}",
                Uint32,
                word,
            )
            for h in ("low", "high")
        )
    else:
        low, high = (_widen_fp8_in_software(permute_bytes(word, 0, s)) for s in (0x1404, 0x3424))
    return low, high


def _widen_fp8_in_software(high_bytes: Uint32) -> Uint32:
    # Moved into fp16's fields, the bits mean the value / 256, subnormals included.
    magnitude = (high_bytes >> 1) & Uint32(0x3F803F80)
    # Only NaN's code, all ones, carries into fp16's top exponent bit, and so stays NaN.
    nan = (magnitude + Uint32(0x00800080)) & Uint32(0x40004000)
    bits = magnitude | nan | (high_bytes & Uint32(0x80008000))
    return ptx("mul.f16x2 $0, $1, $2;", Uint32, bits, Uint32(0x5C005C00))


def _round_to_fp8_in_software(value: Float32) -> Uint32:
    bits = value.bitcast(Uint32)
    size = cute.arch.fmin(cute.math.abs(value), 448.0)
    size_bits = size.bitcast(Uint32)
    normal = ((size_bits + 0x7FFFF + ((size_bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = ptx("cvt.rni.u32.f32 $0, $1;", Uint32, size * 512.0)
    code = select(size < 2.0**-6, subnormal, normal)
    return select(value == value, code, 0x7F) | ((bits >> 24) & 0x80)


def storage_type(dtype: Any) -> Any:
    """The type in which `narrow` returns a `dtype`: 8-bit values travel as bytes."""
    return Uint8 if dtype.width == 8 else dtype


def as_storage(tensor: cute.Tensor) -> cute.Tensor:
    pointer = cute.recast_ptr(tensor.iterator, dtype=storage_type(tensor.element_type))
    return cute.make_tensor(pointer, tensor.layout)


def narrow(value: Float32, dtype: Any, native_fp8: bool) -> Any:
    """Round to nearest even, once. The 8-bit types saturate."""
    if dtype is FP8:
        return Uint8(pack_fp8(value, value) if native_fp8 else _round_to_fp8_in_software(value))
    if dtype is cutlass.Int8:
        return Uint8(clamp(ptx("cvt.rni.s32.f32 $0, $1;", Int32, value), -127, 127))
    return value.to(dtype)
