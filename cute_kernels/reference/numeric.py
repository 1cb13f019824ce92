"""Scales and rounding, as every operator defines them."""

from typing import Any

import torch
from torch import Tensor


def scale_value(scale: Any) -> float:
    """As the kernels see it: rounded to fp32."""
    return torch.as_tensor(scale, dtype=torch.float32).item()


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest even. The 8-bit types saturate."""
    if dtype == torch.int8:
        return values.nan_to_num(0.0).round().clamp(-127, 127).to(dtype)
    if dtype == torch.float8_e4m3fn:
        return values.clamp(-448, 448).to(dtype)
    return values.to(dtype)


def indexable(tensor: Tensor) -> Tensor:
    """torch cannot index FP8 tensors on every device, so they go as bytes."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor
