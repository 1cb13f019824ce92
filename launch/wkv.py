"""RWKV-7 WKV's public function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.launch.arch import KIB, Arch
from cute_kernels.launch.cache import load_kernel
from cute_kernels.launch.checks import (
    FLOAT_DTYPES,
    check_dense_rows,
    check_tensor,
    check_writable,
    dtype_name,
    refuse,
)
from cute_kernels.launch.marshal import absent, is_vectorisable, packed_copy
from cute_kernels.launch.operator import Operator, Runner
from cute_kernels.launch.pdl import use_pdl
from cute_kernels.launch.selection import Selection, choose
from cute_kernels.reference import wkv as reference
from cute_kernels.wkv.config import HEAD_SIZE, RING_BYTES, WkvConfig

INPUTS = ("r", "w", "k", "v", "a", "b")
# The longest sequence that each schedule is chosen for.
MAX_TOKENS = {"step": 1, "short": 6}
LAYOUTS = {
    "step": {"warps": 4, "blocks_per_sm": 1, "block_rows": 32, "row_lanes": 16},
    "short": {"warps": 4, "blocks_per_sm": 1, "block_rows": 64, "row_lanes": 8},
    "long": {"warps": 8, "blocks_per_sm": 2, "block_rows": 64, "shared_bytes": RING_BYTES},
}


class WkvCall(NamedTuple):
    state: Tensor
    r: Tensor
    w: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    out: Tensor | None
    cu_seqlens: Tensor | None
    state_indices: Tensor | None
    kernel: str | None
    enable_pdl: bool | None


class Problem(NamedTuple):
    dtype: str
    packed: bool
    heads: int  # over all sequences
    tokens: int  # in the longest sequence; packed ones are taken to have at least one each
    kernel: str | None


class Wkv(Operator):
    call_type = WkvCall
    outputs = ("out",)

    def check(self, call: Any) -> Problem:
        state, r, packed = call.state, call.r, call.cu_seqlens is not None
        check_tensor("state", state, [torch.float32], ("slots", "H", HEAD_SIZE, HEAD_SIZE))
        if state.numel() and not is_vectorisable(state):
            refuse("state's stride", state.stride(), "dense rows that are aligned to 16 bytes")
        check_writable("state", state)
        device, (slots, heads) = state.device, state.shape[:2]
        leading = ["N"] if packed else [slots if call.state_indices is None else "B", "T"]
        check_tensor("r", r, FLOAT_DTYPES, (*leading, heads * HEAD_SIZE), device=device)
        for name in INPUTS[1:] + (() if call.out is None else ("out",)):
            check_tensor(name, getattr(call, name), [r.dtype], r.shape, device=device)
        if call.out is not None:
            check_dense_rows("out", call.out)
            check_writable("out", call.out)

        batch, tokens = r.shape[0], r.shape[-2]
        if call.state_indices is not None:
            shape = ["B" if packed else batch]
            check_tensor("state_indices", call.state_indices, [torch.int32], shape, device=device)
        if packed:
            batch = slots if call.state_indices is None else len(call.state_indices)
            check_tensor("cu_seqlens", call.cu_seqlens, [torch.int32], [batch + 1], device=device)
            tokens = max(tokens - batch + 1, 1)
        return Problem(dtype_name(r.dtype), packed, batch * heads, tokens, call.kernel)

    def allocate(self, call: WkvCall) -> WkvCall:
        return call if call.out is not None else call._replace(out=call.r.new_empty(call.r.shape))

    def is_empty(self, call: WkvCall) -> bool:
        return call.r.numel() == 0

    def select(self, problem: Problem, arch: Arch) -> Selection:
        def objection(name: str) -> str | None:
            slower = problem.kernel is None and problem.tokens > MAX_TOKENS.get(
                name, problem.tokens
            )
            return f"it is slower beyond {MAX_TOKENS[name]} tokens" if slower else None

        kernel, passed_over = choose(tuple(LAYOUTS), objection, problem.kernel)
        layout = LAYOUTS[kernel]
        if kernel == "long" and 2 * problem.heads <= arch.sm_count:
            # Half a head for each SM, padded so that PDL cannot place two blocks on one.
            padded = max(RING_BYTES, arch.shared_per_block(2) + KIB)
            layout = layout | {"blocks_per_sm": 1, "block_rows": 32, "shared_bytes": padded}
        config = WkvConfig(kernel, problem.dtype, problem.packed, **layout)
        return Selection(kernel, config, passed_over)

    def bind(self, call: WkvCall, problem: Any, selection: Selection, arch: Arch) -> Runner:
        kernel = load_kernel(selection.config, arch)
        no_indices = absent(call.state.device, torch.int32, 1)
        in_place = [is_vectorisable(getattr(call, name)) for name in INPUTS]

        def run(call: WkvCall) -> None:
            inputs = [
                x if fits else packed_copy(x) for x, fits in zip(call[1:7], in_place, strict=True)
            ]
            indices = no_indices if call.state_indices is None else call.state_indices
            pdl = use_pdl(call.enable_pdl, arch.has_pdl)
            kernel((call.state, *inputs, call.out, call.cu_seqlens, indices, pdl))

        return run

    def run_reference(self, call: Any) -> None:
        reference.run(call)


_wkv = Wkv("rwkv7_wkv", mutates=("state",))


def rwkv7_wkv(
    state: Tensor,
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    kernel: str | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """RWKV-7's recurrence. Returns y and updates the fp32 [B, H, 64 value, 64 key] state in place.

    The inputs are [B, T, 64 * H], or [N, 64 * H] with `cu_seqlens`.
    """
    return _wkv(
        WkvCall(state, r, w, k, v, a, b, out, cu_seqlens, state_indices, kernel, enable_pdl)
    ).out
