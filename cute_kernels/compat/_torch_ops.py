"""The adapters under the `torch.ops` names that their callers use."""

from collections.abc import Callable
from typing import Any

import torch

from cute_kernels.compat import rwkv7_wkv_fp32_v2, trtllm

_libraries: list[torch.library.Library] = []  # a library's operators live as long as it does


def _define(namespace: str, name: str, function: Callable[..., Any], mutates: list[str]) -> None:
    if hasattr(getattr(torch.ops, namespace), name):
        return
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", _FAKES.get(name, _writes_only), lib=library)
    _libraries.append(library)


def _writes_only(*arguments: Any) -> None:
    return None


def _fake_gather_tree(*arguments: Any) -> torch.Tensor:
    return arguments[1].new_empty(arguments[-4:-1])


_FAKES: dict[str, Callable[..., Any]] = {
    "noaux_tc_op": trtllm.noaux_tc_op,
    "gather_tree": _fake_gather_tree,
}


def register_torch_ops() -> None:
    """Define TensorRT-LLM's and RWKV's `torch.ops`, leaving alone any that exist."""
    _define("trtllm", "noaux_tc_op", trtllm.noaux_tc_op, [])
    _define(
        "tensorrt_llm", "gather_tree", trtllm.gather_tree, ["sequence_lengths", "cum_log_probs"]
    )
    for name in rwkv7_wkv_fp32_v2.__all__:
        _define("rwkv7_wkv_fp32_v2", name, getattr(rwkv7_wkv_fp32_v2, name), ["state", "y"])
