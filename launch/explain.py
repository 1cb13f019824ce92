"""Asking what a call would run, and compiling it ahead of time."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cute_kernels.launch.arch import Arch, device_arch, named_arch
from cute_kernels.launch.cache import cached_object
from cute_kernels.launch.checks import refuse
from cute_kernels.launch.operator import OPERATORS, Operator, import_arrays
from cute_kernels.launch.selection import Selection


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Which kernel a call gets on an architecture, and why the others were passed over."""

    kernel: str
    arch: str
    passed_over: Mapping[str, str]
    workspace_bytes: int
    details: str  # the kernel's static configuration, for people to read

    def __str__(self) -> str:
        others = [f"  not {name}: {reason}" for name, reason in self.passed_over.items()]
        return "\n".join([f"{self.kernel} on {self.arch} ({self.details})", *others])


def make_call(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> tuple[Operator, Any]:
    import cute_kernels

    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if name not in OPERATORS:
        refuse("op", repr(op), f"one of {', '.join(OPERATORS)}")
    bound = inspect.signature(getattr(cute_kernels, name)).bind(*args, **kwargs)
    bound.apply_defaults()
    return OPERATORS[name], import_arrays(OPERATORS[name].make_call(**bound.arguments))


def _find_arch(name: str | None, device: torch.device) -> Arch:
    if name is not None:
        return named_arch(name)
    if not torch.cuda.is_available():
        refuse("arch", None, "a name such as 'sm_90', since this machine has no GPU to ask")
    return device_arch(device.index if device.type == "cuda" else torch.cuda.current_device())


def resolve(
    op: Callable[..., Any] | str, /, *args: Any, arch: str | None = None, **kwargs: Any
) -> tuple[Selection, Arch, Explanation]:
    operator, call = make_call(op, *args, **kwargs)
    problem = operator.describe(call)
    target = _find_arch(arch, call[0].device)
    selection = operator.select(problem, target)
    workspace = operator.workspace_bytes(problem, selection, target)
    explanation = Explanation(
        selection.kernel, target.name, selection.passed_over, workspace, selection.config.label
    )
    return selection, target, explanation


def explain(
    op: Callable[..., Any] | str, /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Explanation:
    """Say which kernel `op(*args, **kwargs)` would get, without running or compiling it.

    Meta tensors will do, and no GPU is needed when `arch`, such as "sm_90", is given.
    """
    return resolve(op, *args, arch=arch, **kwargs)[2]


def precompile(
    op: Callable[..., Any] | str, /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Explanation:
    """Like `explain`, and also compile that kernel into the disk cache."""
    selection, target, explanation = resolve(op, *args, arch=arch, **kwargs)
    cached_object(selection.config, target, must_store=True)
    return explanation
