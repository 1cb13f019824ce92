"""The public function that merges attention over shards of a sequence."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.launch.arch import Arch
from cute_kernels.launch.cache import load_kernel
from cute_kernels.launch.checks import (
    FLOAT_DTYPES,
    INT32_MAX,
    check_integer,
    check_tensor,
    dtype_name,
    refuse,
    vector_width,
)
from cute_kernels.launch.operator import Operator, Runner
from cute_kernels.launch.pdl import use_pdl
from cute_kernels.launch.selection import Selection, only_kernel
from cute_kernels.reference.merge import merge
from cute_kernels.sharding.config import MergeConfig


class MergeCall(NamedTuple):
    outs: Tensor
    lses: Tensor
    enable_pdl: bool | None
    out: Tensor | None = None
    lse: Tensor | None = None


def _stacked(name: str, shards: Any) -> Any:
    if not isinstance(shards, (list, tuple)):
        return shards
    if not shards:
        refuse(name, "empty", "at least one shard")
    check_tensor(f"{name}[0]", shards[0], FLOAT_DTYPES)
    for index, shard in enumerate(shards):
        check_tensor(
            f"{name}[{index}]", shard, [shards[0].dtype], shards[0].shape, device=shards[0].device
        )
    return torch.stack(list(shards))


class Merge(Operator):
    call_type = MergeCall
    outputs = ("out", "lse")

    def make_call(self, outs: Any, lses: Any, enable_pdl: bool | None) -> MergeCall:  # type: ignore[override]
        return MergeCall(_stacked("outs", outs), _stacked("lses", lses), enable_pdl)

    def check(self, call: MergeCall) -> MergeConfig:
        outs = call.outs
        check_tensor("outs", outs, FLOAT_DTYPES)
        if outs.ndim < 3 or outs.shape[0] == 0 or outs.shape[-1] == 0:
            refuse("outs' shape", list(outs.shape), "[shards, ..., D], with a shard and a channel")
        check_integer("outs' elements in a shard", math.prod(outs.shape[1:]), 0, INT32_MAX - 2**11)
        check_tensor("lses", call.lses, [torch.float32], outs.shape[:-1], device=outs.device)
        vector = vector_width([outs], math.gcd(outs.shape[-1], 16 // outs.element_size()))
        return MergeConfig(dtype_name(outs.dtype), outs.ndim - 1, vector)

    def allocate(self, call: MergeCall) -> MergeCall:
        if call.out is not None:
            return call
        out, lse = (tensor.new_empty(tensor.shape[1:]) for tensor in (call.outs, call.lses))
        return call._replace(out=out, lse=lse)

    def select(self, problem: MergeConfig, arch: Arch) -> Selection:
        return only_kernel("merge_attention", problem)

    def bind(self, call: MergeCall, problem: Any, selection: Selection, arch: Arch) -> Runner:
        kernel = load_kernel(selection.config, arch)

        def run(call: Any) -> None:
            pdl = use_pdl(call.enable_pdl, arch.has_pdl)
            kernel(call.outs, call.lses.unsqueeze(-1), call.out, call.lse.unsqueeze(-1), pdl)

        return run

    def run_reference(self, call: Any) -> None:
        for target, exact in zip((call.out, call.lse), merge(call.outs, call.lses), strict=True):
            target.copy_(exact)


_merge = Merge("merge_attention")


def merge_attention(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint shards of a sequence into `(out, lse)` over all of it.

    `outs` is [shards, ..., D] and `lses` is [shards, ...]; lists are stacked first.
    """
    call = _merge(_merge.make_call(outs, lses, enable_pdl))
    return call.out, call.lse
