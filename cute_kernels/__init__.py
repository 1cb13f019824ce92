"""LLM-inference kernels in the CuTe DSL, called from PyTorch.

The names exported here are the public interface. The modules behind them are private.
"""

from cute_kernels.launch.attention.mla import mla_decode
from cute_kernels.launch.attention.workspace import attention_workspace
from cute_kernels.launch.attention.xqa import (
    pack_draft_mask,
    xqa_append_decode,
    xqa_beam_decode,
    xqa_decode,
)
from cute_kernels.launch.explain import Explanation, explain, precompile
from cute_kernels.launch.gather_tree import BeamHypotheses, GatherTreeResult, gather_tree
from cute_kernels.launch.merge import merge_attention
from cute_kernels.launch.pdl import set_pdl
from cute_kernels.launch.rmsnorm import fused_add_rms_norm, rms_norm
from cute_kernels.launch.routing import noaux_tc
from cute_kernels.launch.wkv import rwkv7_wkv

__version__ = "0.1.0"

__all__ = [
    "BeamHypotheses",
    "Explanation",
    "GatherTreeResult",
    "attention_workspace",
    "explain",
    "fused_add_rms_norm",
    "gather_tree",
    "merge_attention",
    "mla_decode",
    "noaux_tc",
    "pack_draft_mask",
    "precompile",
    "rms_norm",
    "rwkv7_wkv",
    "set_pdl",
    "xqa_append_decode",
    "xqa_beam_decode",
    "xqa_decode",
]
