"""The expert router's public function."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.launch.arch import Arch
from cute_kernels.launch.cache import load_kernel
from cute_kernels.launch.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dtype,
    check_integer,
    check_number,
    check_tensor,
    check_writable,
    dtype_name,
    refuse,
    vector_width,
)
from cute_kernels.launch.operator import Operator, Runner
from cute_kernels.launch.pdl import use_pdl
from cute_kernels.launch.selection import Selection, only_kernel
from cute_kernels.reference import routing as reference
from cute_kernels.routing.config import RoutingConfig, lane_experts

MAX_EXPERTS = 1024
MAX_GROUPS = MAX_TOPK = 32


class RoutingCall(NamedTuple):
    logits: Tensor
    bias: Tensor
    n_group: int
    topk_group: int
    topk: int
    routed_scaling_factor: float
    renormalize: bool
    out_dtype: torch.dtype
    enable_pdl: bool | None
    weights: Tensor | None
    ids: Tensor | None


def _unpack(out: Any) -> tuple[Any, Any]:
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None or out[1] is None:
        refuse("out", f"a {type(out).__name__}", "a pair (weights, ids)", TypeError)
    return out[0], out[1]


class Router(Operator):
    call_type = RoutingCall
    outputs = ("weights", "ids")

    def make_call(self, **arguments: Any) -> RoutingCall:
        weights, ids = _unpack(arguments.pop("out"))
        return RoutingCall(**arguments, weights=weights, ids=ids)

    def check(self, call: Any) -> RoutingConfig:
        logits, device = call.logits, getattr(call.logits, "device", None)
        check_tensor("logits", logits, FLOAT_DTYPES, ("T", "E"))
        tokens, experts = logits.shape
        check_integer("logits' number of experts", experts, 2, MAX_EXPERTS)
        check_tensor("bias", call.bias, FLOAT_DTYPES, [experts], device=device)
        check_integer("n_group", call.n_group, 1, MAX_GROUPS)
        if experts % call.n_group or experts < 2 * call.n_group:
            refuse(
                "n_group",
                call.n_group,
                f"one that splits {experts} experts into groups of 2 or more",
            )
        size = experts // call.n_group
        check_integer("topk_group", call.topk_group, 1, call.n_group)
        check_integer("topk", call.topk, 1, min(MAX_TOPK, call.topk_group * size))
        check_number("routed_scaling_factor", call.routed_scaling_factor)
        check_choice("renormalize", call.renormalize, (False, True))
        check_dtype("out_dtype", call.out_dtype, FLOAT_DTYPES)
        if call.weights is not None:
            # `out` decides the dtype, unless `out_dtype` was moved from its default.
            dtypes = FLOAT_DTYPES if call.out_dtype == torch.float32 else [call.out_dtype]
            for name, tensor, accepted in (
                ("out[0]", call.weights, dtypes),
                ("out[1]", call.ids, [torch.int32]),
            ):
                check_tensor(name, tensor, accepted, (tokens, call.topk), device=device)
                check_writable(name, tensor)
        return RoutingConfig(
            experts=experts,
            groups=int(call.n_group),
            topk=int(call.topk),
            logits_dtype=dtype_name(logits.dtype),
            bias_dtype=dtype_name(call.bias.dtype),
            out_dtype=dtype_name(call.out_dtype if call.weights is None else call.weights.dtype),
            vector=vector_width(
                (logits, call.bias), math.gcd(8, size, lane_experts(experts, int(call.n_group)))
            ),
        )

    def allocate(self, call: RoutingCall) -> RoutingCall:
        if call.weights is not None:
            return call
        shape, new = (call.logits.shape[0], call.topk), call.logits.new_empty
        return call._replace(
            weights=new(shape, dtype=call.out_dtype), ids=new(shape, dtype=torch.int32)
        )

    def select(self, problem: RoutingConfig, arch: Arch) -> Selection:
        return only_kernel("noaux_tc", problem)

    def bind(self, call: RoutingCall, problem: Any, selection: Selection, arch: Arch) -> Runner:
        kernel = load_kernel(selection.config, arch)
        options = int(call.topk_group), float(call.routed_scaling_factor), int(call.renormalize)

        def run(call: RoutingCall) -> None:
            pdl = use_pdl(call.enable_pdl, arch.has_pdl)
            kernel(call.logits, call.bias, call.weights, call.ids, *options, pdl)

        return run

    def run_reference(self, call: Any) -> None:
        weights, ids = reference.route(call)
        call.weights.copy_(weights)
        call.ids.copy_(ids)


_router = Router("noaux_tc")


def noaux_tc(
    logits: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    *,
    renormalize: bool = True,
    out: tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype = torch.float32,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's expert routing, from [T, E] logits to [T, topk] `(weights, ids)`."""
    options = (n_group, topk_group, topk, routed_scaling_factor, renormalize, out_dtype, enable_pdl)
    call = _router(RoutingCall(logits, bias, *options, *_unpack(out)))
    return call.weights, call.ids
