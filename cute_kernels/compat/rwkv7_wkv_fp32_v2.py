"""The entry points of the `rwkv7_wkv_fp32_v2` extension. Each computes the same function."""

from collections.abc import Callable

from torch import Tensor

import cute_kernels as ck
from cute_kernels.compat._views import shaped
from cute_kernels.launch.checks import refuse

__all__ = ["forward", "forward_block", "forward_seq", "forward_small"]


def _entry_point(kernel: str | None) -> Callable[..., None]:
    def forward(
        B: int, T: int, C: int, H: int, state: Tensor,
        r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, y: Tensor,
    ) -> None:  # fmt: skip
        if C != 64 * H:
            refuse("C", C, f"64 * H, which is {64 * H}")
        named = zip("rwkvaby", (r, w, k, v, a, b, y), strict=True)
        *inputs, out = (shaped(name, tensor, B, T, C) for name, tensor in named)
        ck.rwkv7_wkv(shaped("state", state, B, H, 64, 64), *inputs, out=out, kernel=kernel)

    return forward


forward = _entry_point(None)
forward_seq = _entry_point("long")
forward_small = _entry_point("step")
forward_block = _entry_point("short")
