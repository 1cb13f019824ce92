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
from cute_kernels.launch.pdl import set_pdl

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "attention_workspace",
    "explain",
    "mla_decode",
    "pack_draft_mask",
    "precompile",
    "set_pdl",
    "xqa_append_decode",
    "xqa_beam_decode",
    "xqa_decode",
]
