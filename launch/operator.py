"""The path that every call takes: public function, checks, selection, cached compile, kernel.

Checks and selection depend only on shapes, strides, dtypes, alignment and options. They run once
for each such signature and leave a plan, which later calls find with one dictionary lookup.
"""

from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch

from cute_kernels.launch import torch_ops
from cute_kernels.launch.arch import ARCHS, Arch, device_arch, is_current_device
from cute_kernels.launch.checks import OverlapGuard, check_choice, refuse
from cute_kernels.launch.selection import Selection

Runner = Callable[[Any], None]

MAX_PLANS = 4096
_PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_PLAIN_VALUES = frozenset((type(None), bool, int, float, str, torch.dtype))
OPERATORS: dict[str, "Operator"] = {}


class Operator:
    """One public function. A call is a named tuple of its arguments, the first being a tensor."""

    call_type: ClassVar[Any]
    outputs: ClassVar[tuple[str, ...]]  # fields that `allocate` fills when they are None
    may_equal: ClassVar[Collection[set[str]]] = ()

    def __init__(self, name: str, mutates: tuple[str, ...] = ()) -> None:
        self.name = name
        self.written = (*self.outputs, *mutates)
        self._plans: dict[Any, Callable[[Any], Any]] = {}
        self.torch_op = torch_ops.TorchOp(name, self.call_type, self.written, self._run)
        OPERATORS[name] = self

    def make_call(self, **arguments: Any) -> Any:
        """From the public function's arguments."""
        return self.call_type(**arguments)

    def check(self, call: Any) -> Any:
        """Raise, or describe the problem. Reads no tensor's contents."""
        raise NotImplementedError

    def allocate(self, call: Any) -> Any:
        """The call with its outputs filled in. torch.compile traces this."""
        raise NotImplementedError

    def is_empty(self, call: Any) -> bool:
        return call[0].numel() == 0

    def select(self, problem: Any, arch: Arch) -> Selection:
        raise NotImplementedError

    def workspace_bytes(self, problem: Any, selection: Selection, arch: Arch) -> int:
        return 0

    def bind(self, call: Any, problem: Any, selection: Selection, arch: Arch) -> Runner:
        """A function that launches the kernel for any call with this one's signature."""
        raise NotImplementedError

    def run_reference(self, call: Any) -> None:
        raise NotImplementedError

    def __call__(self, call: Any) -> Any:
        """Run the call, and return it with its outputs."""
        if torch.compiler.is_compiling():
            return self._dispatch(call)
        return self._run(call)

    def _run(self, call: Any) -> Any:
        signature = _signature(call)
        plan = self._plans.get(signature)
        if plan is None:
            call = import_arrays(call)
            if any(map(_is_wrapped_tensor, call)):
                return self._dispatch(call)
            plan = self._make_plan(call)
            if signature is not None:
                if len(self._plans) >= MAX_PLANS:
                    self._plans.clear()
                self._plans[signature] = plan
        return plan(call)

    def _dispatch(self, call: Any) -> Any:
        call = self.allocate(call)
        with torch.no_grad():
            self.torch_op(call)
        return torch_ops.forbid_backward(self.name, call, self.written)

    def describe(self, call: Any) -> Any:
        check_choice("enable_pdl", call.enable_pdl, (None, True, False))
        return self.check(call)

    def _make_plan(self, call: Any) -> Callable[[Any], Any]:
        problem = self.describe(call)
        guard = OverlapGuard(call, self.written, self.may_equal)
        run = self._make_runner(call, problem)
        tracks_gradients = any(getattr(value, "requires_grad", False) for value in call)
        allocate = self.allocate

        def plan(call: Any) -> Any:
            guard.check(call)
            call = allocate(call)
            run(call)
            if tracks_gradients and torch.is_grad_enabled():
                return torch_ops.forbid_backward(self.name, call, self.written)
            return call

        return plan

    def _make_runner(self, call: Any, problem: Any) -> Runner:
        device = call[0].device
        if device.type not in ("cpu", "cuda", "meta"):
            refuse(f"{call._fields[0]}'s device", device, "cuda, cpu or meta")
        if device.type != "cuda" and getattr(call, "kernel", None) is not None:
            self.select(problem, ARCHS["sm_90"])  # where every kernel runs: this checks the name
        if device.type == "meta" or self.is_empty(call):
            return lambda call: None
        if device.type == "cpu":
            return torch.no_grad()(self.run_reference)
        arch = device_arch(device.index)
        launch = self.bind(call, problem, self.select(problem, arch), arch)
        return _on_device(device.index, launch)


def _on_device(index: int, launch: Runner) -> Runner:
    def run(call: Any) -> None:
        if is_current_device(index):
            launch(call)
        else:
            with torch.cuda.device(index):
                launch(call)

    return run


def _signature(call: Any) -> tuple[Any, ...] | None:
    """Everything that a plan depends on, or None if an argument is of an unusual type."""
    parts: list[Any] = []
    for x in call:
        kind = type(x)
        if kind in _PLAIN_VALUES:
            parts += (kind, x)
        elif kind in _PLAIN_TENSORS and x.layout is torch.strided:
            parts += (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad)
        else:
            return None
    return tuple(parts)


def _is_wrapped_tensor(value: Any) -> bool:
    """Fake tensors and other subclasses that see operations only through the dispatcher."""
    return isinstance(value, torch.Tensor) and torch._C._dispatch_keys(value).has(
        torch._C.DispatchKey.Python
    )


def import_arrays(call: Any) -> Any:
    """View other libraries' arrays as tensors, with no copy."""
    return call._make(
        torch.from_dlpack(x) if hasattr(x, "__dlpack__") and not isinstance(x, torch.Tensor) else x
        for x in call
    )
