"""A kernel that lets its PDL dependents start at once, and writes their inputs much later."""

import functools

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute

from cute_kernels.launch.arch import device_arch
from cute_kernels.launch.cache import compile_kernel
from cute_kernels.primitives.ptx import ptx
from cute_kernels.primitives.sync import wait_for_previous_kernel
from cute_kernels.primitives.tensors import fake_tensor

BLOCKS, THREADS = 8, 256
DELAY_MILLISECONDS = 5  # far longer than the host takes to launch the dependent


@cute.kernel
def _copy_late(source: cute.Tensor, target: cute.Tensor):
    wait_for_previous_kernel()
    for _ in range(DELAY_MILLISECONDS * 10):
        ptx("nanosleep.u32 100000;", None, pure=False)
    first = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    for index in range(first, source.shape[0], BLOCKS * THREADS):
        target[index] = source[index]


@cute.jit
def _launch(source: cute.Tensor, target: cute.Tensor, stream: cuda.CUstream):
    _copy_late(source, target).launch(grid=[BLOCKS], block=[THREADS], stream=stream)


class LateWriter:
    def build(self):
        return _launch, (fake_tensor(cutlass.Int32, 1), fake_tensor(cutlass.Int32, 1))


@functools.cache
def _kernel():
    return compile_kernel(LateWriter(), device_arch(0))


def write_late(source, target):
    _kernel()(source, target)
