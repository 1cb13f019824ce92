"""Operators as `torch.library` ops, for torch.compile. Eager calls go around the dispatcher."""

import contextvars
import typing
from collections.abc import Callable, Collection
from typing import Any

import torch

_NAMESPACE = "cute_kernels"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    float: "float",
    int: "SymInt",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}
_inside_op = contextvars.ContextVar("inside_op", default=False)
inside_torch_op = _inside_op.get


class TorchOp:
    """An op that takes a call's fields, writes the tensors named in `written` and returns nothing.

    A field that may be a float or a tensor becomes two optional arguments.
    """

    def __init__(
        self, name: str, call_type: Any, written: Collection[str], run: Callable[[Any], Any]
    ) -> None:
        self._call_type, self._run = call_type, run
        parameters, either = [], []
        for field, hint in typing.get_type_hints(call_type).items():
            kinds = [k for k in typing.get_args(hint) or [hint] if k is not type(None)]
            optional = "?" if typing.get_args(hint) else ""
            either.append(len(kinds) == 2)
            if len(kinds) == 2:
                parameters += [f"float? {field}", f"Tensor? {field}_tensor"]
            else:
                alias = f"({field}!)" if field in written else ""
                parameters.append(f"{_SCHEMA_TYPES[kinds[0]]}{alias}{optional} {field}")
        self._either = tuple(either)
        _library.define(f"{name}({', '.join(parameters)}) -> ()")
        _library.impl(name, self._implement, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", lambda *flat: None, lib=_library)
        self.overload = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def flatten(self, call: Any) -> list[Any]:
        flat: list[Any] = []
        for value, either in zip(call, self._either, strict=True):
            if not either:
                flat.append(value)
            else:
                flat += [None, value] if isinstance(value, torch.Tensor) else [value, None]
        return flat

    def _unflatten(self, flat: tuple[Any, ...]) -> Any:
        values, fields = iter(flat), []
        for either in self._either:
            value, tensor = next(values), next(values) if either else None
            fields.append(value if tensor is None else tensor)
        return self._call_type(*fields)

    def _implement(self, *flat: Any) -> None:
        token = _inside_op.set(True)
        try:
            with torch.no_grad():
                self._run(self._unflatten(flat))
        finally:
            _inside_op.reset(token)

    def __call__(self, call: Any) -> None:
        self.overload(*self.flatten(call))


# The error is an op, so that a compiled backward raises when it runs, not when it is traced.
@torch.library.custom_op(f"{_NAMESPACE}::refuse_backward", mutates_args=())
def _refuse_backward(name: str, gradient: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(f"cute_kernels.{name} is forward-only: it has no backward pass")


_refuse_backward.register_fake(lambda name, gradient, source: torch.empty_like(source))


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.op_name = name
        ctx.layouts = [(source.shape, source.dtype) for source in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        likes = [gradient.new_empty(shape, dtype=dtype) for shape, dtype in ctx.layouts]
        return None, None, *[_refuse_backward(ctx.op_name, gradient, like) for like in likes]


def forbid_backward(name: str, call: Any, written: Collection[str]) -> Any:
    """Tie what a call wrote to its inputs by a node that raises, instead of a silent zero."""
    if not torch.is_grad_enabled():
        return call
    sources = [value for value in call if isinstance(value, torch.Tensor) and value.requires_grad]
    for field in written if sources else ():
        result = getattr(call, field)
        if result is not None and result.dtype.is_floating_point and result.element_size() > 1:
            if not field.endswith("_cache"):
                result.copy_(_ForwardOnly.apply(name, result.detach(), *sources))
    return call
