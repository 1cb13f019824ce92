"""Passing an attention call to its compiled kernel."""

from typing import Any

import torch

from cute_kernels.attention.config import AttentionConfig
from cute_kernels.attention.signature import Settings
from cute_kernels.launch.arch import Arch
from cute_kernels.launch.attention.call import AttentionCall, Problem
from cute_kernels.launch.attention.checks import MAX_CAPACITY
from cute_kernels.launch.attention.tiling import plan_grid
from cute_kernels.launch.attention.workspace import (
    new_workspace,
    provided_workspace,
    workspace_bytes,
)
from cute_kernels.launch.cache import load_kernel
from cute_kernels.launch.checks import refuse
from cute_kernels.launch.marshal import (
    absent,
    as_int32,
    is_vectorisable,
    packed_copy,
    prepared,
    split_scale,
)
from cute_kernels.launch.pdl import use_pdl
from cute_kernels.launch.torch_ops import inside_torch_op


def rope_pairs(table: torch.Tensor) -> torch.Tensor:
    """Either layout of a RoPE table, viewed as [positions, pairs, (cos, sin)]."""
    if table.ndim == 3:
        return table
    pairs, (by_row, by_column) = table.shape[1] // 2, table.stride()
    return table.as_strided((table.shape[0], pairs, 2), (by_row, by_column, pairs * by_column))


def _first_beam(lengths: torch.Tensor) -> torch.Tensor:
    return as_int32(lengths if lengths.ndim == 1 else lengths[:, 0])


def _position_words(positions: torch.Tensor) -> torch.Tensor:
    """int64 positions, viewed as [B, (low, high)]; int32 ones as [B, 1]."""
    return positions.as_strided((len(positions), 1), (positions.stride(0), 1)).view(torch.int32)


class AttentionLaunch:
    """Launches every call that has one signature."""

    def __init__(
        self, call: AttentionCall, problem: Problem, config: AttentionConfig, arch: Arch
    ) -> None:
        grid = plan_grid(problem, config, arch)
        self.workspace_bytes = workspace_bytes(grid.partial_bytes)
        if call.workspace is not None and call.workspace.numel() < self.workspace_bytes:
            needed = f"{self.workspace_bytes} bytes or more, from attention_workspace(nbytes=...)"
            refuse("workspace", f"{call.workspace.numel()} bytes", needed)
        self.device, self.mode, self.has_pdl = call.q.device, problem.mode, arch.has_pdl
        self.copies_q = not is_vectorisable(call.q)
        self.latent = config.latent
        self.default_scale = problem.head_dim**-0.5
        self.no_floats = absent(self.device, torch.float32, 1)
        self.no_lse = absent(self.device, torch.float32, call.q.ndim - 1)
        settings = Settings(
            head_major=int(call.kv_layout == "HND"),
            unsigned_lengths=int(call.seq_lens.dtype == torch.uint32),
            page_shift=problem.page_size.bit_length() - 1,
            group=problem.group,
            queries=problem.queries,
            row_tiles=grid.row_tiles,
            shares=grid.shares,
            window=min(int(call.window_size or MAX_CAPACITY), MAX_CAPACITY),
            split_tiles=(problem.split_size or 0) // config.tile_tokens,
            beams_per_tile=grid.beams_per_tile,
            interleaved_rope=int(call.rope_style == "gptj"),
            softcap=float(call.softcap or 0.0),
        )
        self.settings = prepared(settings)
        self.kernel = load_kernel(config, arch)

    def _optional_indices(self, tensor: torch.Tensor | None, rank: int) -> torch.Tensor:
        return absent(self.device, torch.int32, rank) if tensor is None else as_int32(tensor)

    def _mode_operands(self, call: Any) -> tuple[Any, ...]:
        """`Operands` from `draft_mask` to `context_lens`."""
        mask = rope = positions = indirection = context = None
        if self.mode in ("drafts", "ragged"):
            mask = self._optional_indices(call.draft_mask, call.q.ndim - 1)
        elif self.mode == "append":
            table = call.rope_cos_sin
            rope = absent(self.device, torch.float32, 3) if table is None else rope_pairs(table)
            given = None if call.positions is None else _position_words(call.positions)
            positions = self._optional_indices(given, 2)
        elif self.mode == "beams":
            indirection = as_int32(call.cache_indirection)
            given = None if call.context_lens is None else _first_beam(call.context_lens)
            context = self._optional_indices(given, 1)
        return mask, call.cu_seqlens_q, rope, positions, indirection, context

    def _workspace(self, given: torch.Tensor | None) -> torch.Tensor:
        if given is not None:
            return given
        if inside_torch_op():
            # torch.compile's CUDA graphs refuse memory that outlives the op that allocated it.
            return new_workspace(self.workspace_bytes, self.device)
        return provided_workspace(self.workspace_bytes, self.device)

    def __call__(self, call: Any) -> None:
        q, table, no_floats = call.q, call.page_table, self.no_floats
        if self.copies_q:
            q = packed_copy(q)
        softmax_scale = self.default_scale if call.softmax_scale is None else call.softmax_scale
        operands = (
            q,
            call.k_cache,
            call.v_cache,
            table.unsqueeze(2) if table.ndim == 3 else table,
            _first_beam(call.seq_lens),
            call.out,
            self.no_lse if call.lse is None else call.lse,
            self._workspace(call.workspace),
            no_floats if call.sinks is None else call.sinks,
            *split_scale(softmax_scale, no_floats),
            *split_scale(call.k_scale, no_floats),
            *split_scale(call.v_scale, no_floats),
            *split_scale(call.out_scale, no_floats),
            *(split_scale(call.q_scale, no_floats) if self.latent else (None, None)),
            *self._mode_operands(call),
            use_pdl(call.enable_pdl, self.has_pdl),
        )
        self.kernel(operands, self.settings)
