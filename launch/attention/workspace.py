"""Scratch memory for split KV: arrival counters, which a launch leaves at zero, then partials."""

import torch

from cute_kernels.attention.config import WORKSPACE_PER_COUNTER_BYTE
from cute_kernels.launch.arch import device_arch
from cute_kernels.launch.checks import check_integer

_GRAIN = 16 * WORKSPACE_PER_COUNTER_BYTE
# More than any call needs without `split_size`. Calls with it use the rest, so it never shrinks.
_DEFAULT_BYTES_PER_SM = 257 * 1024

# By (device, stream, capturing): the capture that owns the buffer, or 0, and the buffer.
_provided: dict[tuple[int, int, bool], tuple[int, torch.Tensor]] = {}


def workspace_bytes(partial_bytes: int) -> int:
    return -(-partial_bytes // (_GRAIN - 16)) * _GRAIN


def new_workspace(nbytes: int, device: torch.device) -> torch.Tensor:
    workspace = torch.empty(nbytes, dtype=torch.uint8, device=device)
    workspace[: nbytes // WORKSPACE_PER_COUNTER_BYTE].zero_()
    return workspace


def attention_workspace(
    device: torch.device | str | int | None = None, *, nbytes: int | None = None
) -> torch.Tensor:
    """Make a workspace for the attention operators. Never clear, slice or write to it.

    Use one for each stream, and one for each graph that may replay while another runs. The default
    size serves every call without `split_size`; `explain(...).workspace_bytes` gives a call's need.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if nbytes is not None:
        check_integer("nbytes", nbytes, 0)
    elif device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        nbytes = workspace_bytes(device_arch(index).sm_count * _DEFAULT_BYTES_PER_SM)
    return new_workspace(-(-(nbytes or 0) // _GRAIN) * _GRAIN, device)


def _capture_id(stream: int) -> int:
    from cuda.bindings import driver

    error, _, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
    if error != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with {error!r}")
    return int(capture)


def provided_workspace(nbytes: int, device: torch.device) -> torch.Tensor:
    """The library's own: one for each stream, and one for each capture.

    A capture's buffer comes from its graph's private pool, with the zeroing captured too. So the
    graph keeps it whatever is called later, and shares it with no graph that may run beside it.
    """
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    capturing = torch._C._cuda_isCurrentStreamCapturing()
    owner = _capture_id(stream) if capturing else 0
    key = (device.index, stream, capturing)
    held = _provided.get(key)
    if held is None or held[0] != owner or held[1].numel() < nbytes:
        held = _provided[key] = (owner, new_workspace(nbytes, device))
    return held[1]
