"""Small matrix products with fp32's accuracy, on one warp's TF32 tensor cores.

In registers a matrix is (pair, row tile, column tile): of each 8 x 8 tile, a lane holds two
adjacent elements of one row. That is how an MMA leaves its result. It takes its operands with the
summed axis in another order, which is harmless when both agree, so results feed straight back in.
"""

import itertools
from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Float32, Int32, TFloat32, Uint32
from cutlass.cute.nvgpu import warp

from cute_kernels.primitives.tensors import vector_at

TILE = 8
WARP_ROWS = 16
_TF32_BITS = 0xFFFFE000


def zeros(columns: int, rows: int = WARP_ROWS) -> cute.Tensor:
    registers = cute.make_rmem_tensor((2, rows // TILE, columns // TILE), Float32)
    registers.fill(0.0)
    return registers


def pairs(registers: cute.Tensor) -> Iterator[tuple[cute.Tensor, Int32, Int32]]:
    """Each of this lane's pairs, with its row and its first column."""
    lane = cute.arch.lane_idx()
    row, column = (cute.make_layout((4, TILE), stride=by)(lane) for by in ((0, 1), (2, 0)))
    for across, down in itertools.product(range(registers.shape[2]), range(registers.shape[1])):
        yield registers[None, down, across], row + TILE * down, column + TILE * across


def load(matrix: cute.Tensor) -> cute.Tensor:
    registers = zeros(matrix.shape[1], matrix.shape[0])
    for pair, row, column in pairs(registers):
        if matrix.stride[1] == 1:
            cute.autovec_copy(vector_at(matrix, (row, column), 2), pair)
        else:
            pair[0], pair[1] = matrix[row, column], matrix[row, column + 1]
    return registers


def store(registers: cute.Tensor, matrix: cute.Tensor) -> None:
    for pair, row, column in pairs(registers):
        cute.autovec_copy(pair, vector_at(matrix, (row, column), 2))


def column_block(registers: cute.Tensor, width: int, index: int) -> cute.Tensor:
    shape = (*registers.shape[:2], width // TILE)
    return cute.make_tensor(registers.iterator + index * cute.size(shape), cute.make_layout(shape))


def transposed(matrix: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))


def _split(values: list[Float32], layout: cute.Layout) -> list[cute.Tensor]:
    """An operand as two TF32 terms. The tensor cores ignore the second one's last bits."""
    high, low = (cute.make_rmem_tensor(len(values), Float32) for _ in range(2))
    for index, value in enumerate(values):
        high[index] = (value.bitcast(Uint32) & Uint32(_TF32_BITS)).bitcast(Float32)
        low[index] = value - high[index]
    return [
        cute.make_tensor(cute.recast_ptr(term.iterator, dtype=TFloat32), layout)
        for term in (high, low)
    ]


def add_product(
    result: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    exact_a: bool = False,
    lower_b: bool = False,
) -> None:
    """result += a bᵀ, with b in shared memory.

    An `exact_a` fits TF32, as 16-bit floats do. A `lower_b` is a stack of lower triangular squares.
    """
    mma, steps = cute.make_tiled_mma(warp.MmaTF32Op((WARP_ROWS, TILE, TILE))), a.shape[2]
    for step in range(steps):
        tiles = [i for i in range(result.shape[2]) if not lower_b or i % steps >= step]
        a_values = [a[element, down, step] for element in range(2) for down in range(2)]
        a_terms = _split(a_values, cute.make_layout(((2, 2), 1, 1)))
        b_pairs = [load(cute.local_tile(b, (TILE, TILE), (tile, step))) for tile in tiles]
        b_terms = [_split([pair[0], pair[1]], cute.make_layout((2, 1, 1))) for pair in b_pairs]
        for left, right in [(1, 0)] * (not exact_a) + [(0, 1), (0, 0)]:
            for tile, terms in zip(tiles, b_terms, strict=True):
                c = cute.make_tensor(result.iterator + 4 * tile, cute.make_layout(((2, 2), 1, 1)))
                cute.gemm(mma, c, a_terms[left], terms[right], c)
