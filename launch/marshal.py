"""From torch arguments to what a compiled kernel takes."""

import functools
from typing import Any

import torch

from cute_kernels.launch.checks import has_dense_rows, row_alignment

Scale = float | torch.Tensor


def _empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# What torch.compile's own code allocates with: it skips the dispatcher. Private, so it may go.
empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided)


@functools.cache
def absent(device: torch.device, dtype: torch.dtype, rank: int) -> torch.Tensor:
    """Stands for an optional tensor that was not given. It owns no memory."""
    return torch.empty((0,) * rank, dtype=dtype, device=device)


def as_int32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype is torch.int32 else tensor.view(torch.int32)


def is_vectorisable(tensor: torch.Tensor) -> bool:
    return has_dense_rows(tensor) and row_alignment(tensor) == 16


def packed_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The slower, correct path for a small input whose layout a kernel cannot address."""
    return tensor.clone(memory_format=torch.contiguous_format)


def prepared(scalars: tuple[Any, ...]) -> Any:
    """A tuple that every call passes, converted once."""
    import tvm_ffi

    return tvm_ffi.convert(tuple(scalars))


def split_scale(scale: Any, no_tensor: torch.Tensor | None) -> tuple[float, torch.Tensor | None]:
    if type(scale) is float:
        return scale, no_tensor
    if isinstance(scale, torch.Tensor):
        return 1.0, scale if scale.ndim == 1 else scale.view(1)
    return float(scale), no_tensor
