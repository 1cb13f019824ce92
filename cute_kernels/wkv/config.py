"""Everything that a WKV kernel is compiled for. Plain Python: it imports no compiler."""

from dataclasses import dataclass
from typing import Any

HEAD_SIZE = 64


@dataclass(frozen=True)
class WkvConfig:
    kernel: str
    dtype: str
    packed: bool
    row_lanes: int  # lanes that share a row of the state
    thread_rows: int
    warps: int
    unroll: int  # steps in one turn of the inner loop

    @property
    def label(self) -> str:
        return f"wkv_{self.kernel}_{self.dtype}_{self.thread_rows}x{HEAD_SIZE // self.row_lanes}"

    @property
    def block_rows(self) -> int:
        return self.warps * 32 // self.row_lanes * self.thread_rows

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        from cute_kernels.wkv.kernel import Wkv

        kernel = Wkv(self)
        return kernel, kernel.fake_arguments()
