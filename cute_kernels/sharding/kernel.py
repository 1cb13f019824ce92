"""Attention over a whole sequence, from its results over shards. A thread takes one vector."""

import functools
import math
import operator
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.primitives.numeric import (
    DTYPES,
    LOG2_E,
    NOTHING_SEEN,
    divide,
    exp2,
    reciprocal_or_zero,
    select,
)
from cute_kernels.primitives.sync import wait_for_previous_kernel
from cute_kernels.primitives.tensors import fake_tensor, row_at
from cute_kernels.primitives.vectors import Run
from cute_kernels.sharding.config import MergeConfig

THREADS = 128


def _shard(tensor: cute.Tensor, index: Int32) -> cute.Tensor:
    return tensor[(index, *[None] * (cute.rank(tensor) - 1))]


class MergeShards:
    def __init__(self, config: MergeConfig) -> None:
        self.config = config

    def fake_arguments(self) -> tuple[Any, ...]:
        """An lse arrives with a last axis of size 1."""
        dtype, dense = DTYPES[self.config.dtype], self.config.vector > 1
        ranks = (self.config.rank + 1, self.config.rank)
        pairs = [(fake_tensor(dtype, r, dense_rows=dense), fake_tensor(Float32, r)) for r in ranks]
        return *pairs[0], *pairs[1], Int32(0)

    @cute.jit
    def __call__(
        self,
        outs: cute.Tensor,
        lses: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        pdl: Int32,
        stream: cuda.CUstream,
    ) -> None:
        vectors = functools.reduce(operator.mul, out.shape, Int32(1)) // self.config.vector
        self.merge_attention(outs, lses, out, lse, vectors).launch(
            grid=[cute.ceil_div(vectors, THREADS)], block=[THREADS], use_pdl=pdl, stream=stream
        )

    @cute.kernel
    def merge_attention(
        self,
        outs: cute.Tensor,
        lses: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        vectors: Int32,
    ) -> None:
        vector = self.config.vector
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        row = divide(index * vector, out.shape[-1])
        channel = index * vector - row * out.shape[-1]
        wait_for_previous_kernel()
        if index < vectors:
            peak, total = Float32(NOTHING_SEEN), Float32(0.0)
            for shard in cutlass.range(outs.shape[0], unroll=4):
                peak = cute.arch.fmax(peak, row_at(_shard(lses, shard), row)[0])
            sums = [Float32(0.0)] * vector
            for shard in cutlass.range(outs.shape[0], unroll=4):
                weight = exp2((row_at(_shard(lses, shard), row)[0] - peak) * LOG2_E)
                values = (
                    Run(row_at(_shard(outs, shard), row), channel, vector, vector).load().widened()
                )
                total += weight
                sums = _accumulate(sums, values, weight)
            target = Run(row_at(out, row), channel, vector, vector)
            target.store([value * reciprocal_or_zero(total) for value in sums])
            if channel == 0:
                row_lse = row_at(lse, row)
                row_lse[0] = peak + cute.math.log2(total) * math.log(2)


def _accumulate(sums: list[Float32], values: list[Float32], weight: Float32) -> list[Float32]:
    """An empty shard's output may hold anything."""
    return [select(weight == 0.0, s, s + v * weight) for s, v in zip(sums, values, strict=True)]
