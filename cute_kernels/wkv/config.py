"""Everything that a WKV kernel is compiled for. Plain Python: it imports no compiler."""

from dataclasses import dataclass
from typing import Any

HEAD_SIZE = 64
CHUNK = 16  # tokens that "long" takes at once
CHUNK_SLOTS = 2
# One chunk's fp32 matrices, as (rows, columns, row stride). The strides avoid bank conflicts.
CHUNK_REGIONS = {
    "readers": (2 * CHUNK, HEAD_SIZE, HEAD_SIZE + 8),  # A over R
    "writers": (2 * CHUNK, HEAD_SIZE, HEAD_SIZE + 4),  # B over K
    "values": (CHUNK, HEAD_SIZE, HEAD_SIZE + 4),
    "overlaps": (2 * CHUNK, 2 * CHUNK, 2 * CHUNK + 8),  # readers times writers
    "decay": (1, HEAD_SIZE, HEAD_SIZE),
}
CHUNK_FLOATS = sum(rows * stride for rows, _, stride in CHUNK_REGIONS.values())
RING_BYTES = CHUNK_SLOTS * (4 * CHUNK_FLOATS + 16)  # each slot has two barriers


@dataclass(frozen=True)
class WkvConfig:
    kernel: str
    dtype: str
    packed: bool
    warps: int
    blocks_per_sm: int  # at least; without it, ptxas spills to reach an occupancy of its choosing
    block_rows: int  # of a head's state
    row_lanes: int = 0  # lanes that share a row, in "step" and "short"
    shared_bytes: int = 0

    @property
    def label(self) -> str:
        return f"wkv_{self.kernel}_{self.dtype}_r{self.block_rows}"

    @property
    def thread_rows(self) -> int:
        return self.block_rows * self.row_lanes // (32 * self.warps)

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        from cute_kernels.wkv.kernel import Wkv

        kernel = Wkv(self)
        return kernel, kernel.fake_arguments()
