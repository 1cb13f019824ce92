"""The floors: kernels that only read, or only copy, a number of bytes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
import torch

from cute_kernels.launch.arch import device_arch
from cute_kernels.launch.cache import compile_kernel
from cute_kernels.primitives.tensors import fake_tensor, vector_at
from perf.case import FLOOR, Contender, Entry
from perf.timing import input_sets

THREADS = 256
WORDS = 4  # in one 128-bit access


@dataclasses.dataclass(frozen=True)
class Stream:
    """One block for each run of bytes: blocks start in address order, which DRAM likes best."""

    copies: bool
    vectors: int
    label = "floor"

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        words = [fake_tensor(cutlass.Int32, 1, dense_rows=True, align=16) for _ in range(2)]
        return _Streamer(self), tuple(words)


class _Streamer:
    def __init__(self, config: Stream) -> None:
        self.config = config

    @cute.jit
    def __call__(self, source: cute.Tensor, target: cute.Tensor, stream: cuda.CUstream) -> None:
        blocks = cute.ceil_div(source.shape[0], THREADS * WORDS * self.config.vectors)
        self.floor(source, target).launch(grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream)

    @cute.kernel
    def floor(self, source: cute.Tensor, target: cute.Tensor) -> None:
        vectors = self.config.vectors
        first = cute.arch.block_idx()[0] * THREADS * vectors + cute.arch.thread_idx()[0]
        starts = [(first + i * THREADS) * WORDS for i in range(vectors)]
        words = cute.make_rmem_tensor((WORDS, vectors), cutlass.Int32)
        for i in cutlass.range_constexpr(vectors):
            start = cutlass.min(starts[i], source.shape[0] - WORDS)
            cute.autovec_copy(vector_at(source, start, WORDS), words[None, i])
        if cutlass.const_expr(self.config.copies):
            for i in cutlass.range_constexpr(vectors):
                if starts[i] < source.shape[0]:
                    cute.autovec_copy(words[None, i], vector_at(target, starts[i], WORDS))
        # A store that almost never happens keeps the loads alive.
        elif words.load().reduce(cute.ReductionOp.ADD, 0, 0) == 0x12345678:
            target[0] = 1


@functools.cache
def _kernel(config: Stream) -> Any:
    return compile_kernel(config, device_arch(torch.cuda.current_device()))


def floor_calls(nbytes: int, copies: bool = False) -> list[Callable[[], object]]:
    """Calls that read `nbytes`, and with `copies` also write as many."""
    words = max(1, nbytes // 16) * WORDS
    sets = input_sets(nbytes * (2 if copies else 1))
    sources = torch.randint(2**31 - 1, (sets, words), dtype=torch.int32, device="cuda")
    targets = torch.empty_like(sources if copies else sources[:, :WORDS])
    kernel = _kernel(Stream(copies, vectors=1 if copies else 8))
    return [functools.partial(kernel, *pair) for pair in zip(sources, targets, strict=True)]


def floor(nbytes: int, copies: bool = False) -> Entry:
    return FLOOR, lambda: Contender(floor_calls(nbytes, copies))
