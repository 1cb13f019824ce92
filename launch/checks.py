"""Argument checks. Each message names the argument, what came and what is accepted."""

import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

import torch

FP8 = torch.float8_e4m3fn
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
INDEX_DTYPES = (torch.int32, torch.uint32)
INT32_MAX = 2**31 - 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def refuse(name: str, came: Any, accepted: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"{name} is {came}; accepted: {accepted}")


def _one_of(choices: Collection[Any]) -> str:
    return " or ".join(str(choice) for choice in dict.fromkeys(choices))


def check_dtype(name: str, dtype: Any, accepted: Collection[torch.dtype]) -> None:
    if dtype not in accepted:
        refuse(name, dtype, _one_of(accepted), TypeError)


def check_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    *shapes: Sequence[int | str],
    device: torch.device | None = None,
) -> None:
    """`value` must match one of `shapes`, if any are given. A string stands for any extent."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        refuse(name, f"a {type(value).__name__}", "a dense tensor", TypeError)
    check_dtype(f"{name}'s dtype", value.dtype, dtypes)
    if shapes and not any(_matches(value.shape, shape) for shape in shapes):
        accepted = [f"[{', '.join(map(str, shape))}]" for shape in shapes]
        refuse(f"{name}'s shape", list(value.shape), _one_of(accepted))
    if device is not None and value.device != device:
        refuse(f"{name}'s device", value.device, f"{device}, like the first argument")


def _matches(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    return len(actual) == len(shape) and all(
        isinstance(wanted, str) or extent == wanted
        for extent, wanted in zip(actual, shape, strict=True)
    )


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    accepted = f"an integer from {low}" + (" up" if high is None else f" to {high}")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(name, repr(value), accepted, TypeError)
    if int(value) < low or (high is not None and int(value) > high):
        refuse(name, value, accepted)


def check_number(name: str, value: Any, accepted: str = "a finite number") -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        refuse(name, f"a {type(value).__name__}", accepted, TypeError)
    if not math.isfinite(value) or math.fabs(value) > torch.finfo(torch.float32).max:
        refuse(name, value, accepted)


def check_scale(name: str, value: Any, device: torch.device, divisor: bool = False) -> None:
    accepted = "a finite float or a one-element float32 tensor"
    if isinstance(value, torch.Tensor):
        check_tensor(name, value, [torch.float32], device=device)
        if value.numel() != 1:
            refuse(f"{name}'s shape", list(value.shape), accepted)
        return
    check_number(name, value, accepted)
    if divisor and value == 0:
        refuse(name, value, "anything but 0, since values are divided by it")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        refuse(name, repr(value), _one_of([repr(choice) for choice in choices]))


def check_dense_rows(name: str, tensor: torch.Tensor) -> None:
    if not has_dense_rows(tensor):
        refuse(f"{name}'s last stride", tensor.stride(-1), "1")


def has_dense_rows(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1 or tensor.numel() == 0


def address(tensor: torch.Tensor) -> int:
    """A tensor with no memory, meta or fake, counts as a view of an aligned buffer."""
    if tensor.is_meta or tensor.untyped_storage().device.type == "meta":
        return int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def row_alignment(tensor: torch.Tensor) -> int:
    """The power of two, at most 16, that divides the address of every row."""
    size = tensor.element_size()
    leading = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return math.gcd(16, address(tensor), *(s * size for extent, s in leading if extent > 1))


def vector_width(tensors: Iterable[torch.Tensor | None], multiple: int) -> int:
    """The most elements, dividing `multiple`, that every row of every tensor can move at once."""
    for tensor in tensors:
        if tensor is not None and not has_dense_rows(tensor):
            return 1
        if tensor is not None and row_alignment(tensor) < 16:
            multiple = math.gcd(multiple, row_alignment(tensor) // tensor.element_size())
    return multiple


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """No two elements may share an address."""
    reach = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride <= reach and tensor.numel():
            refuse(f"{name}'s stride", tensor.stride(), "a layout whose elements do not overlap")
        reach += stride * (extent - 1)


def _span_bytes(tensor: torch.Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


class OverlapGuard:
    """Refuses a written tensor that shares memory with another argument.

    Spans depend on shapes alone and are found once; each call then only compares addresses.
    """

    def __init__(self, call: Any, written: Collection[str], may_equal: Collection[set[str]] = ()):
        fields = [
            (index, name, _span_bytes(value))
            for index, (name, value) in enumerate(zip(call._fields, call, strict=True))
            if isinstance(value, torch.Tensor) and value.numel() and not value.is_meta
        ]
        self._pairs = [
            (*first, *second, {first[1], second[1]} in may_equal)
            for first in fields
            for second in fields
            if first[1] in written and (second[1] not in written or first[0] < second[0])
        ]

    def check(self, call: Any) -> None:
        for index, name, span, other_index, other_name, other_span, may_equal in self._pairs:
            tensor, other = call[index], call[other_index]
            distance = other.data_ptr() - tensor.data_ptr()
            if -other_span < distance < span and not _is_harmless(tensor, other, may_equal):
                raise ValueError(f"{name} overlaps {other_name}; accepted: separate memory")


def _is_harmless(first: torch.Tensor, second: torch.Tensor, may_equal: bool) -> bool:
    """The same elements where that is allowed, or interleaved slices of one wider tensor."""
    distance = second.data_ptr() - first.data_ptr()
    if distance == 0:
        strides = zip(first.shape, first.stride(), second.stride(), strict=False)
        alike = first.shape == second.shape and first.dtype == second.dtype
        return may_equal and alike and all(n == 1 or a == b for n, a, b in strides)
    periods = {stride * first.element_size() for stride in first.stride() if stride}
    return any(
        _reach_within(first, period) <= distance % period <= period - _reach_within(second, period)
        for period in periods
    )


def _reach_within(tensor: torch.Tensor, period: int) -> int:
    """How many bytes a tensor spans once its addresses are taken modulo `period`."""
    size = tensor.element_size()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return size + sum((extent - 1) * (stride * size % period) for extent, stride in axes)
