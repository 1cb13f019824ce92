"""RMSNorm, with an optional residual add. A row is read once and stays in registers."""

import functools
import operator
from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr
from cutlass.cute.runtime import make_fake_tensor

from cute_kernels.primitives.numeric import DTYPES, divide, fma, multiply, select
from cute_kernels.primitives.sync import is_small_launch, read_from_block, wait_for_previous_kernel
from cute_kernels.primitives.tensors import Scale, fake_scale, read_scale, row_at
from cute_kernels.primitives.tracing import TraceObject
from cute_kernels.primitives.vectors import Run
from cute_kernels.primitives.warp import reduce_lanes
from cute_kernels.rmsnorm.config import CHUNK, RmsNormConfig


class Arguments(NamedTuple):
    x: cute.Tensor
    weight: Any
    residual: Any
    out: cute.Tensor
    eps: Float32
    weight_offset: Float32
    out_scale: Scale
    rows: Int32


class Row(TraceObject):
    """One thread's share of a row."""

    def __init__(self, config: RmsNormConfig, args: Arguments) -> None:
        self.config, self.args = config, args
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        row_in_block = divide(thread, config.row_threads)
        self.thread = thread - row_in_block * config.row_threads
        self.own_part = Int32(0)
        if config.clustered:
            self.own_part, block = cute.arch.block_idx_in_cluster(), divide(block, config.parts)
        row = block * config.block_rows + row_in_block
        self.exists = row < args.rows if config.block_rows > 1 else Boolean(True)
        self.x, self.residual, self.out = (
            row_at(t, row) for t in (args.x, args.residual, args.out)
        )
        self.layout = cute.make_layout((CHUNK, config.row_threads, config.chunks, config.parts))
        self.sums = cute.make_tensor(cute.arch.alloc_smem(Float32, 33), cute.make_layout(33))

    def _runs(self, tensor: cute.Tensor, part: Int32) -> list[Run]:
        config = self.config
        limit = select(self.exists, Int32(config.width), 0)
        exact = cute.size(self.layout) == config.width and config.block_rows == 1
        starts = [self.layout((0, self.thread, chunk, part)) for chunk in range(config.chunks)]
        return [
            Run(tensor, start, CHUNK, config.vector, None if exact else limit) for start in starts
        ]

    def _load(self, tensor: Any, part: Int32) -> Any:
        return None if tensor is None else [run.load() for run in self._runs(tensor, part)]

    def prefetch(self, *tensors: Any) -> None:
        for tensor in tensors:
            for run in () if tensor is None else self._runs(tensor, self.own_part):
                run.prefetch()

    def _inputs(self, part: Int32, x: Any, residual: Any) -> list[list[Float32]]:
        """What is normalised: x, or the sum as it was rounded into the residual."""
        values = [run.widened() for run in x]
        if residual is None:
            return values
        sums = [
            list(map(operator.add, a, b.widened())) for a, b in zip(values, residual, strict=True)
        ]
        targets = self._runs(self.residual, part)
        return [run.store(total).widened() for run, total in zip(targets, sums, strict=True)]

    @staticmethod
    def _squares(values: list[list[Float32]]) -> Float32:
        chains = [
            functools.reduce(lambda s, x: fma(x, x, s), chunk, Float32(0.0)) for chunk in values
        ]
        return functools.reduce(operator.add, chains)

    @cute.jit
    def _sum_over_row(self, value: Float32) -> Float32:
        config, sums, lane = self.config, self.sums, cute.arch.lane_idx()
        value = reduce_lanes(value, operator.add, min(config.row_threads, 32))
        warps = config.row_threads // 32
        if const_expr(warps > 1):
            if lane == 0:
                sums[self.thread >> 5] = value
            cute.arch.sync_threads()
            value = functools.reduce(operator.add, [sums[warp] for warp in range(warps)])
        if const_expr(config.clustered):
            if self.thread == 0:
                sums[32] = value
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
            parts = [read_from_block(sums.iterator + 32, block) for block in range(config.parts)]
            value = functools.reduce(operator.add, parts)
            cute.arch.cluster_arrive()  # no block may exit while another still reads its sum
        return value

    def _factor(self, squares: Float32, inverse_scale: Float32) -> Float32:
        mean = fma(self._sum_over_row(squares), 1.0 / self.config.width, self.args.eps)
        return multiply(cute.math.rsqrt(mean), inverse_scale)

    def _write(self, part: Int32, values: Any, weights: Any, factor: Float32) -> None:
        for chunk, run in enumerate(self._runs(self.out, part)):
            gains = [Float32(1.0)] * CHUNK if weights is None else weights[chunk].widened()
            offset = 0.0 if weights is None else self.args.weight_offset
            scaled = [
                multiply(multiply(value, factor), gain + offset)
                for value, gain in zip(values[chunk], gains, strict=True)
            ]
            run.store(scaled, self.config.native_fp8)

    def normalise(self) -> None:
        part, weight = self.own_part, self.args.weight
        x, residual = self._load(self.x, part), self._load(self.residual, part)
        # Early weights hide their latency, if the registers can hold them.
        early = self.config.chunks <= 4
        weights = self._load(weight, part) if early else None
        inverse_scale = cute.arch.rcp_approx(read_scale(self.args.out_scale))
        values = self._inputs(part, x, residual)
        factor = self._factor(self._squares(values), inverse_scale)
        self._write(part, values, weights if early else self._load(weight, part), factor)
        if self.config.clustered:
            cute.arch.cluster_wait()

    @cute.jit
    def normalise_in_two_passes(self) -> None:
        """A very wide row on a GPU without clusters. The second read comes from the L2."""
        squares = Float32(0.0)
        for part in cutlass.range(self.config.parts, unroll=1):
            loaded = self._load(self.x, part), self._load(self.residual, part)
            squares += self._squares(self._inputs(part, *loaded))
        factor = self._factor(squares, cute.arch.rcp_approx(read_scale(self.args.out_scale)))
        source = self.x if const_expr(self.residual is None) else self.residual
        for part in cutlass.range(self.config.parts, unroll=1):
            values = self._inputs(part, self._load(source, part), None)
            self._write(part, values, self._load(self.args.weight, part), factor)


class RmsNorm:
    def __init__(self, config: RmsNormConfig) -> None:
        self.config = config

    def fake_arguments(self) -> tuple[Any, ...]:
        """They state every shape and alignment, so the compiled entry refuses what does not fit."""
        config = self.config
        leading = [cute.sym_int32() for _ in range(config.rank - 1)]

        def fake(name: str | None, rows: list[Any]) -> Any:
            if name is None:
                return None
            size = DTYPES[name].width // 8
            multiple = min(config.vector, 16 // size)
            strides = [cute.sym_int64(divisibility=multiple) for _ in rows]
            strides.append(cute.sym_int64() if config.vector == 1 else 1)
            shape = (*rows, config.width)
            return make_fake_tensor(
                DTYPES[name], shape, tuple(strides), assumed_align=multiple * size
            )

        tensors = [
            fake(name, leading)
            for name in (config.x_dtype, config.residual_dtype, config.out_dtype)
        ]
        return (
            *tensors,
            fake(config.weight_dtype, []),
            Float32(0),
            Float32(0),
            *(fake_scale() if config.device_scale else (Float32(1), None)),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        residual: Any,
        out: cute.Tensor,
        weight: Any,
        eps: Float32,
        weight_offset: Float32,
        out_scale: Float32,
        out_scale_tensor: Any,
        pdl: Int32,
        stream: cuda.CUstream,
    ) -> None:
        config = self.config
        rows = functools.reduce(operator.mul, x.shape[:-1], Int32(1))
        scale = Scale(out_scale, out_scale_tensor)
        cluster = config.parts if const_expr(config.clustered) else 1
        self.rms_norm(Arguments(x, weight, residual, out, eps, weight_offset, scale, rows)).launch(
            grid=(cute.ceil_div(rows, config.block_rows) * cluster, 1, 1),
            block=(config.row_threads * config.block_rows, 1, 1),
            cluster=(cluster, 1, 1) if const_expr(config.clustered) else None,
            use_pdl=pdl,
            stream=stream,
        )

    @cute.kernel
    def rms_norm(self, args: Arguments) -> None:
        row = Row(self.config, args)
        if is_small_launch():
            row.prefetch(row.x, row.residual)
        if cute.arch.block_idx()[0] == 0:  # from every block, it would swamp a few L2 lines
            row.prefetch(args.weight)
        wait_for_previous_kernel()
        if const_expr(self.config.parts == 1 or self.config.clustered):
            row.normalise()
        else:
            row.normalise_in_two_passes()
