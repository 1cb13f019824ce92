"""Kernel arguments: their compile-time stand-ins, and the optional ones."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr
from cutlass.cute.runtime import make_fake_tensor

from cute_kernels.primitives.numeric import divide


def fake_tensor(dtype: Any, rank: int, *, dense_rows: bool = False, align: int = 0) -> cute.Tensor:
    """Any shape and any 64-bit strides; with `dense_rows`, the last stride is 1."""
    shape = tuple(cute.sym_int32() for _ in range(rank))
    strides = [cute.sym_int64() for _ in range(rank)]
    if dense_rows:
        strides[-1] = 1
    return make_fake_tensor(dtype, shape, tuple(strides), assumed_align=align or dtype.width // 8)


def is_given(tensor: cute.Tensor) -> Any:
    """An absent optional tensor arrives empty, so that one compiled kernel serves both cases."""
    return tensor.shape[0] > 0


def aligned(pointer: cute.Pointer, alignment: int) -> cute.Pointer:
    """The same address, with the alignment that the host has checked."""
    return cute.make_ptr(pointer.dtype, pointer.toint(), pointer.memspace, assumed_align=alignment)


def vector_at(tensor: cute.Tensor, coordinate: Any, length: int) -> cute.Tensor:
    """`length` adjacent elements that are aligned for one access."""
    pointer = tensor.iterator + cute.crd2idx(coordinate, tensor.layout)
    size = length * tensor.element_type.width // 8
    return cute.make_tensor(aligned(pointer, min(size, 16)), cute.make_layout(length))


def row_at(tensor: Any, row: Int32) -> Any:
    """The last axis at a flat index over the others. None stays None."""
    if tensor is None or cute.rank(tensor) == 1:
        return tensor
    coordinate: list[Any] = [None]
    for extent in reversed(tensor.shape[1:-1]):
        outer = divide(row, extent)
        coordinate.insert(0, row - outer * extent)
        row = outer
    return tensor[(row, *coordinate)]


def copy_async(source: cute.Tensor, target: cute.Tensor, valid: Boolean) -> None:
    """Start a 16-byte cp.async. Where not `valid`, it reads nothing and writes zeros."""
    op = cute.nvgpu.cpasync.CopyG2SOp(cache_mode=cute.nvgpu.LoadCacheMode.GLOBAL)
    atom = cute.make_copy_atom(op, source.element_type, num_bits_per_copy=128)
    predicate = cute.make_rmem_tensor(1, Boolean)
    predicate[0] = valid
    layout = cute.make_layout(((cute.size(source), 1),))
    source, target = (cute.make_tensor(tensor.iterator, layout) for tensor in (source, target))
    cute.copy(atom, source, target, pred=predicate)


class LineCopy:
    """Shares out a (row, channel) tile in 16-byte vectors, with adjacent threads along a line."""

    def __init__(self, dtype: Any, line_bytes: int, threads: int) -> None:
        self.vector, self.line_threads = 128 // dtype.width, line_bytes // 16
        self.lines = threads // self.line_threads
        self.tiled = cute.make_tiled_copy_tv(
            cute.make_copy_atom(cute.nvgpu.cpasync.CopyG2SOp(), dtype, num_bits_per_copy=128),
            cute.make_layout((self.lines, self.line_threads), stride=(self.line_threads, 1)),
            cute.make_layout((1, self.vector)),
        )

    def rows(self, thread: Int32, count: int) -> list[Int32]:
        return [divide(thread, self.line_threads) + row for row in range(0, count, self.lines)]

    def partition(self, thread: Int32, tile: cute.Tensor) -> list[tuple[Int32, list[Any]]]:
        """Each of this thread's rows, with the (channel, target) of its vectors there."""
        targets = self.tiled.get_slice(thread).partition_D(tile)
        first = (thread & (self.line_threads - 1)) * self.vector
        channels = range(0, cute.size(tile, mode=[1]), self.line_threads * self.vector)
        return [
            (row, [(first + channel, targets[None, i, j]) for j, channel in enumerate(channels)])
            for i, row in enumerate(self.rows(thread, cute.size(tile, mode=[0])))
        ]


class Scale(NamedTuple):
    """A host float, or a one-element device tensor that replaces it."""

    constant: Float32
    tensor: Any


def fake_scale() -> tuple[Float32, cute.Tensor]:
    return Float32(1), fake_tensor(Float32, 1)


@cute.jit
def read_scale(scale: Scale) -> Float32:
    value, tensor = scale
    if const_expr(tensor is not None):
        if is_given(tensor):
            value = tensor[0]
    return value
