"""Everything that an RMSNorm kernel is compiled for. Plain Python: it imports no compiler."""

from dataclasses import dataclass
from typing import Any

# Adjacent elements that a thread owns, whatever their type and alignment. With it, the order of
# summation depends on the row's width alone.
CHUNK = 8


@dataclass(frozen=True)
class RmsNormConfig:
    width: int
    rank: int
    x_dtype: str
    weight_dtype: str | None
    residual_dtype: str | None
    out_dtype: str
    device_scale: bool  # compiled in, because an unused tensor argument costs host time
    vector: int  # elements in one access; 1 also allows any last stride
    row_threads: int
    chunks: int  # for each thread
    parts: int  # of a row: blocks of a cluster, or without clusters turns of one block
    clustered: bool
    block_rows: int
    native_fp8: bool

    @property
    def label(self) -> str:
        name = "rms_norm" if self.residual_dtype is None else "fused_add_rms_norm"
        return f"{name}_{self.x_dtype}_n{self.width}_v{self.vector}"

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        from cute_kernels.rmsnorm.kernel import RmsNorm

        kernel = RmsNorm(self)
        return kernel, kernel.fake_arguments()
