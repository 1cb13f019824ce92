"""Choosing among an operator's kernels."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from cute_kernels.launch.cache import KernelConfig
from cute_kernels.launch.checks import refuse


class Selection(NamedTuple):
    kernel: str
    config: KernelConfig
    passed_over: Mapping[str, str]


def only_kernel(name: str, config: KernelConfig) -> Selection:
    return Selection(name, config, {})


def choose(
    preference: tuple[str, ...], objection: Callable[[str], str | None], forced: str | None
) -> tuple[str, dict[str, str]]:
    """The first kernel with no objection, and why each other one was passed over."""
    objections = {name: objection(name) for name in preference}
    if forced is not None:
        if forced not in objections:
            refuse("kernel", repr(forced), f"None, {', '.join(map(repr, preference))}")
        if objections[forced]:
            raise ValueError(f"kernel={forced!r} cannot serve this call: {objections[forced]}")
        chosen, default = forced, f"kernel={forced!r} was asked for"
    else:
        able = [name for name in preference if not objections[name]]
        if not able:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in objections.items())
            raise ValueError(f"no kernel serves this call. {reasons}")
        chosen, default = able[0], f"{able[0]!r} is preferred"
    return chosen, {name: why or default for name, why in objections.items() if name != chosen}
