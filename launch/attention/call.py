"""The arguments of an attention call, and the problem that they describe."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention.config import Mode


class AttentionCall(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    seq_lens: Tensor
    softmax_scale: float | Tensor | None
    k_scale: float | Tensor
    v_scale: float | Tensor
    window_size: int | None
    sinks: Tensor | None
    softcap: float | None
    kv_layout: str
    out: Tensor | None
    out_dtype: torch.dtype | None
    out_scale: float | Tensor
    return_lse: bool
    workspace: Tensor | None
    split_size: int | None
    kernel: str | None
    enable_pdl: bool | None
    draft_mask: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    max_seqlen_q: int | None = None
    rope_cos_sin: Tensor | None = None
    rope_style: str = "neox"
    positions: Tensor | None = None
    cache_indirection: Tensor | None = None
    context_lens: Tensor | None = None
    lse: Tensor | None = None
    q_scale: float | Tensor = 1.0  # MLA only


@dataclass(frozen=True)
class Problem:
    mode: Mode
    q_dtype: str
    cache_dtype: str
    out_dtype: str
    batch: int
    kv_heads: int
    group: int
    queries: int  # the most drafts or beams in a request
    head_dim: int
    page_size: int
    capacity: int
    split_size: int | None
    kernel: str | None
    rope_dtype: str = "float32"
    softcap: bool = False
    shared_context: bool = False
