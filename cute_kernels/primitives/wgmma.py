"""Hopper's warpgroup MMA, with its B operand in shared memory."""

import cutlass.cute as cute
from cutlass import Float32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cute_kernels.primitives.numeric import FP8


class Wgmma:
    """64 x N, where `b` is (N, K). An accumulator is any register tensor in the MMA's order."""

    def __init__(
        self,
        b: cute.Tensor,
        a_major: OperandMajorMode | None = None,
        b_major: OperandMajorMode = OperandMajorMode.K,
    ) -> None:
        """A is in registers, or with `a_major` in shared memory."""
        self.n, dtype = cute.size(b, mode=[0]), b.element_type
        shape = (64, self.n, 256 // dtype.width)
        source = warpgroup.OperandSource.RMEM if a_major is None else warpgroup.OperandSource.SMEM
        operands = (source, OperandMajorMode.K if a_major is None else a_major, b_major)
        if dtype is FP8:
            self.op = warpgroup.MmaF8Op(dtype, dtype, Float32, shape, *operands)
        else:
            self.op = warpgroup.MmaF16BF16Op(dtype, Float32, shape, *operands)
        self.tiled = cute.make_tiled_mma(self.op)
        self.b = self.tiled.make_fragment_B(self.tiled.get_slice(0).partition_B(b))

    def issue(self, accumulator: cute.Tensor, a: cute.Tensor, step: int, accumulate: bool) -> None:
        """Start one step along K."""
        blocks = cute.size(accumulator) * 2 // self.n
        layout = cute.make_layout(((2, 2, self.n // 8), blocks, 1))
        c = cute.make_tensor(accumulator.iterator, layout)
        atom = cute.make_mma_atom(self.op)
        atom.set(warpgroup.Field.ACCUMULATE, accumulate)
        cute.gemm(atom, c, a, self.b[None, None, step], c)

    def multiply(self, accumulator: cute.Tensor, a: cute.Tensor, accumulate: bool) -> None:
        """The whole product with an A in shared memory, complete on return."""
        steps = self.tiled.make_fragment_A(self.tiled.get_slice(0).partition_A(a))
        warpgroup.fence()
        for step in range(cute.size(steps, mode=[2])):
            self.issue(accumulator, steps[None, None, step], step, accumulate or step > 0)
        warpgroup.commit_group()
        warpgroup.wait_group(0)
