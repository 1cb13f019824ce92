"""XQA's public functions."""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from cute_kernels.attention.config import AttentionConfig
from cute_kernels.launch.arch import Arch
from cute_kernels.launch.attention.binding import AttentionLaunch
from cute_kernels.launch.attention.call import AttentionCall, Problem
from cute_kernels.launch.attention.checks import MAX_DRAFTS, check_attention, kv_heads_of
from cute_kernels.launch.attention.tiling import plan_grid, select_attention
from cute_kernels.launch.attention.workspace import workspace_bytes
from cute_kernels.launch.checks import check_tensor, refuse
from cute_kernels.launch.marshal import Scale
from cute_kernels.launch.operator import Operator, Runner
from cute_kernels.launch.selection import Selection
from cute_kernels.reference import attention as reference


class Attention(Operator):
    call_type: ClassVar[Any] = AttentionCall
    outputs = ("out", "lse")

    def __init__(self, name: str, variant: str) -> None:
        caches = ("k_cache", "v_cache") if variant == "append" else ()
        super().__init__(name, mutates=("workspace", *caches))
        self.variant = variant

    def make_call(self, **arguments: Any) -> AttentionCall:
        return AttentionCall(**{"q" if k == "qkv" else k: v for k, v in arguments.items()})

    def check(self, call: AttentionCall) -> Problem:
        return check_attention(call, self.variant)

    def new_out(self, call: AttentionCall) -> Tensor:
        shape = list(call.q.shape)
        if self.variant == "append":
            shape[-2] -= 2 * kv_heads_of(call)
        return call.q.new_empty(shape, dtype=call.out_dtype)

    def allocate(self, call: AttentionCall) -> AttentionCall:
        q, lse = call.q, call.lse
        out = self.new_out(call) if call.out is None else call.out
        if call.return_lse and lse is None:
            lse = q.new_empty(out.shape[:-1], dtype=torch.float32)
        return call if out is call.out and lse is call.lse else call._replace(out=out, lse=lse)

    def select(self, problem: Problem, arch: Arch) -> Selection:
        return select_attention(problem, arch)

    def workspace_bytes(self, problem: Problem, selection: Selection, arch: Arch) -> int:
        config = cast(AttentionConfig, selection.config)
        return workspace_bytes(plan_grid(problem, config, arch).partial_bytes)

    def bind(
        self, call: AttentionCall, problem: Problem, selection: Selection, arch: Arch
    ) -> Runner:
        if problem.batch == 0:
            return _clear_rows  # ragged rows with no request at all: every one is padding
        return AttentionLaunch(call, problem, cast(AttentionConfig, selection.config), arch)

    def run_reference(self, call: Any) -> None:
        reference.run(call, self.variant)


def _clear_rows(call: Any) -> None:
    call.out.zero_()
    if call.lse is not None:
        call.lse.fill_(-torch.inf)


def attention_result(call: Any) -> Any:
    return (call.out, call.lse) if call.return_lse else call.out


_decode = Attention("xqa_decode", "decode")
_append_decode = Attention("xqa_append_decode", "append")
_beam_decode = Attention("xqa_beam_decode", "beams")


def xqa_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    softmax_scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    window_size: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    draft_mask: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    kv_layout: str = "NHD",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale = 1.0,
    return_lse: bool = False,
    workspace: Tensor | None = None,
    split_size: int | None = None,
    kernel: str | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    """Decode attention over a paged KV cache. Returns `out`, or `(out, lse)`.

    `q` is [B, Hq, D], [B, T, Hq, D] with drafts, or [N, Hq, D] with `cu_seqlens_q`. The caches are
    [pages, P, Hkv, D] ("NHD") or [pages, Hkv, P, D] ("HND"), and `page_table` is [B, M].
    `seq_lens` counts the tokens being decoded. docs/attention.md describes every option.
    """
    call = AttentionCall(
        q, k_cache, v_cache, page_table, seq_lens, softmax_scale, k_scale, v_scale, window_size,
        sinks, softcap, kv_layout, out, out_dtype, out_scale, return_lse, workspace, split_size,
        kernel, enable_pdl, draft_mask, cu_seqlens_q, max_seqlen_q,
    )  # fmt: skip
    return attention_result(_decode(call))


def xqa_append_decode(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    rope_cos_sin: Tensor | None = None,
    rope_style: str = "neox",
    positions: Tensor | None = None,
    softmax_scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    window_size: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    kv_layout: str = "NHD",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale = 1.0,
    return_lse: bool = False,
    workspace: Tensor | None = None,
    split_size: int | None = None,
    kernel: str | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    """RoPE, cache append and `xqa_decode` in one launch.

    `qkv` is [B, Hq + 2 * Hkv, D] and is not modified. The new K and V go to position
    `seq_lens - 1`, whose page must already be in the table.
    """
    call = AttentionCall(
        qkv, k_cache, v_cache, page_table, seq_lens, softmax_scale, k_scale, v_scale, window_size,
        sinks, softcap, kv_layout, out, out_dtype, out_scale, return_lse, workspace, split_size,
        kernel, enable_pdl, None, None, None, rope_cos_sin, rope_style, positions,
    )  # fmt: skip
    return attention_result(_append_decode(call))


def xqa_beam_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cache_indirection: Tensor,
    *,
    context_lens: Tensor | None = None,
    softmax_scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    window_size: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    kv_layout: str = "NHD",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale = 1.0,
    return_lse: bool = False,
    workspace: Tensor | None = None,
    split_size: int | None = None,
    kernel: str | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    """`xqa_decode` for beams that share a cache. `q` is [B, W, Hq, D].

    Beam w reads token t from the pages of beam `cache_indirection[b, w, t]`. `context_lens`
    promises that all beams agree on that many first tokens, which are then read only once.
    """
    call = AttentionCall(
        q, k_cache, v_cache, page_table, seq_lens, softmax_scale, k_scale, v_scale, window_size,
        sinks, softcap, kv_layout, out, out_dtype, out_scale, return_lse, workspace, split_size,
        kernel, enable_pdl, cache_indirection=cache_indirection, context_lens=context_lens,
    )  # fmt: skip
    return attention_result(_beam_decode(call))


def pack_draft_mask(mask: Tensor) -> Tensor:
    """Pack a bool [..., T, T], true where draft i sees draft j, into int32 words of bits."""
    check_tensor("mask", mask, [torch.bool])
    if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] > MAX_DRAFTS:
        refuse("mask's shape", list(mask.shape), f"[..., T, T] with T up to {MAX_DRAFTS}")
    words = -(-mask.shape[-1] // 32)
    bits = torch.nn.functional.pad(mask, (0, 32 * words - mask.shape[-1])).unflatten(
        -1, (words, 32)
    )
    return (bits.long() << torch.arange(32, device=mask.device)).sum(-1).to(torch.int32)
