"""RMSNorm's public functions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling as _is_compiling
from torch.nn import Parameter

from cute_kernels.launch.arch import Arch, is_current_device
from cute_kernels.launch.cache import load_kernel
from cute_kernels.launch.checks import (
    FLOAT_DTYPES,
    FP8,
    INT32_MAX,
    check_integer,
    check_number,
    check_scale,
    check_tensor,
    check_writable,
    dtype_name,
    refuse,
    vector_width,
)
from cute_kernels.launch.marshal import Scale, empty_on_current_gpu, split_scale
from cute_kernels.launch.operator import MAX_PLANS, Operator, Runner
from cute_kernels.launch.pdl import use_pdl
from cute_kernels.launch.selection import Selection, only_kernel
from cute_kernels.reference import rmsnorm as reference
from cute_kernels.rmsnorm.config import CHUNK, RmsNormConfig

MAX_WIDTH = 262144
MAX_CLUSTER = 8
MAX_ROW_THREADS = 512
NARROW_BLOCK_THREADS = 128

# A small norm is bound by the host, so the commonest call skips the plan. It relies on the compiled
# entry, which checks every shape, stride, alignment and device before it launches.
_shortcuts: dict[tuple[Any, ...], Callable[[Tensor, Tensor], Tensor]] = {}


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor | None
    eps: float
    weight_offset: float
    out: Tensor | None
    out_scale: float | Tensor
    enable_pdl: bool | None
    residual: Tensor | None = None


def _thread_layout(width: int) -> dict[str, int]:
    """From the width alone, so that a row's bits never depend on its batch."""
    chunks = -(-width // CHUNK)
    parts = min(MAX_CLUSTER, 1 << ((chunks - 1) // (4 * MAX_ROW_THREADS)).bit_length())
    threads = -(-chunks // (parts * (4 if width > 2048 else 2)))
    if threads <= 32:
        threads = 1 << (threads - 1).bit_length()
    else:
        threads = min(-(-threads // 32) * 32, MAX_ROW_THREADS)
    return {
        "row_threads": threads,
        "chunks": -(-chunks // (parts * threads)),
        "parts": parts,
        "block_rows": NARROW_BLOCK_THREADS // threads if threads <= 32 else 1,
    }


def _name(tensor: Tensor | None) -> str | None:
    return None if tensor is None else dtype_name(tensor.dtype)


class RmsNorm(Operator):
    call_type = NormCall
    outputs = ("out",)
    may_equal = ({"out", "x"},)

    def __init__(self, name: str, fused: bool) -> None:
        super().__init__(name, mutates=("x", "residual") if fused else ())
        self.fused = fused

    def check(self, call: NormCall) -> NormCall:
        x = call.x
        check_tensor("x", x, FLOAT_DTYPES)
        if x.ndim == 0:
            refuse("x's shape", [], "[..., N]")
        check_integer("x's last extent", x.shape[-1], 1, MAX_WIDTH)
        check_integer("x's number of rows", math.prod(x.shape[:-1]), 0, INT32_MAX // MAX_CLUSTER)
        wide = (x.dtype, torch.float32)
        if call.weight is not None:
            check_tensor("weight", call.weight, wide, x.shape[-1:], device=x.device)
        if self.fused:
            check_tensor("residual", call.residual, wide, x.shape, device=x.device)
            check_writable("residual", cast(Tensor, call.residual))
        if call.out is not None:
            check_tensor("out", call.out, (x.dtype, FP8), x.shape, device=x.device)
            check_writable("out", call.out)
        elif self.fused:
            check_writable("x", x)
        check_number("eps", call.eps)
        if call.eps < 0:
            refuse("eps", call.eps, "a number from 0 up")
        check_number("weight_offset", call.weight_offset)
        check_scale("out_scale", call.out_scale, x.device, divisor=True)
        return call

    def allocate(self, call: NormCall) -> NormCall:
        if call.out is not None or self.fused:
            return call
        return call._replace(out=torch.empty_like(call.x, memory_format=torch.contiguous_format))

    def select(self, call: NormCall, arch: Arch) -> Selection:
        x, width = call.x, call.x.shape[-1]
        layout = _thread_layout(width)
        tensors = (x, call.weight, call.residual, call.out)
        vector = vector_width(tensors, math.gcd(width, CHUNK))
        # The compiled entry also checks the strides of axes of size 1.
        strides = [s for tensor in tensors if tensor is not None for s in tensor.stride()[:-1]]
        config = RmsNormConfig(
            width=width,
            rank=x.ndim,
            x_dtype=dtype_name(x.dtype),
            weight_dtype=_name(call.weight),
            residual_dtype=_name(call.residual),
            out_dtype=_name(call.out) or dtype_name(x.dtype),
            vector=math.gcd(vector, *strides),
            device_scale=isinstance(call.out_scale, Tensor),
            clustered=layout["parts"] > 1 and arch.sm >= 90,
            native_fp8=arch.converts_fp8,
            **layout,
        )
        return only_kernel("rms_norm", config)

    def bind(self, call: NormCall, problem: Any, selection: Selection, arch: Arch) -> Runner:
        kernel, has_pdl = load_kernel(selection.config, arch), arch.has_pdl
        eps, offset = float(call.eps), float(call.weight_offset)

        def run(call: NormCall) -> None:
            x, weight, _, _, out, out_scale, enable_pdl, residual = call
            scale, pdl = split_scale(out_scale, None), use_pdl(enable_pdl, has_pdl)
            kernel(x, residual, x if out is None else out, weight, eps, offset, *scale, pdl)

        shape, dtype = tuple(call.x.shape), call.x.dtype
        strides = torch.empty(shape, device="meta").stride()

        def shortcut(x: Tensor, weight: Tensor) -> Tensor:
            out = empty_on_current_gpu(shape, strides, dtype)
            kernel(x, None, out, weight, eps, offset, 1.0, None, use_pdl(None, has_pdl))
            return out

        x, weight, vector = call.x, call.weight, cast(RmsNormConfig, selection.config).vector
        if vector == CHUNK and weight is not None and call.out is None and not self.fused:
            if len(_shortcuts) < MAX_PLANS and not isinstance(call.out_scale, Tensor):
                _shortcuts[x.shape, x.dtype, x.get_device(), weight.dtype, eps, offset] = shortcut
        return run

    def run_reference(self, call: Any) -> None:
        reference.run(call)


_rms_norm = RmsNorm("rms_norm", fused=False)
_fused_add_rms_norm = RmsNorm("fused_add_rms_norm", fused=True)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    out_scale: Scale = 1.0,
    enable_pdl: bool | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset) / out_scale, over the last axis."""
    if (
        out is enable_pdl is None
        and not _is_compiling()
        and type(x) is Tensor
        and (type(weight) is Tensor or type(weight) is Parameter)
        and type(eps) is type(weight_offset) is type(out_scale) is float
        and out_scale == 1.0
        and not ((x.requires_grad or weight.requires_grad) and torch.is_grad_enabled())
    ):
        index = x.get_device()
        shortcut = _shortcuts.get((x.shape, x.dtype, index, weight.dtype, eps, weight_offset))
        if shortcut is not None and is_current_device(index):
            try:
                return shortcut(x, weight)
            except (ValueError, RuntimeError, BufferError):
                pass  # another layout, or a bad argument: the checked path sees to both
    return _rms_norm(NormCall(x, weight, eps, weight_offset, out, out_scale, enable_pdl)).out


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    out_scale: Scale = 1.0,
    enable_pdl: bool | None = None,
) -> Tensor:
    """Store x + residual into `residual`, and its `rms_norm` into `out`, or else into `x`."""
    _fused_add_rms_norm(
        NormCall(x, weight, eps, weight_offset, out, out_scale, enable_pdl, residual)
    )
    return x if out is None else out
