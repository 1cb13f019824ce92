"""Buffers that other libraries pass flat."""

import math
from typing import Any

from torch import Tensor

from cute_kernels.launch.checks import refuse


def shaped(name: str, tensor: Any, *shape: int) -> Any:
    """A view, never a copy, since the caller may expect it to be written. None stays None."""
    if not isinstance(tensor, Tensor) or tensor.shape == shape:
        return tensor
    if tensor.numel() != math.prod(shape) or not tensor.is_contiguous():
        refuse(
            f"{name}'s shape",
            list(tensor.shape),
            f"{list(shape)}, or a contiguous buffer of that size",
        )
    return tensor.view(shape)
