"""Everything that an attention kernel is compiled for. Plain Python: it imports no compiler."""

from dataclasses import dataclass
from typing import Any, Literal

CONSUMER_WARPS = 4
CONSUMER_THREADS = 32 * CONSUMER_WARPS
# The share of a workspace, from its start, that holds arrival counters.
WORKSPACE_PER_COUNTER_BYTE = 256

# One warpgroup merges this many pieces of a request. More go through a tree.
MAX_MERGED_PIECES = 48

Mode = Literal["single", "drafts", "ragged", "append", "beams"]


def dtype_bytes(name: str) -> int:
    return {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "int8": 1}[name]


@dataclass(frozen=True)
class AttentionConfig:
    kernel: str
    mode: Mode
    q_dtype: str
    cache_dtype: str
    out_dtype: str
    rope_dtype: str
    key_width: int  # the head size, padded to a multiple of 64
    value_width: int
    rows: int  # query rows in a tile
    tile_tokens: int
    box_tokens: int  # tokens in one TMA copy, or 0 without TMA
    slots: int  # K or V tiles in the ring
    heads_per_block: int  # KV heads, each with its own consumer warpgroup
    blocks_per_sm: int
    min_shared_bytes: int
    softcap: bool
    fixed_splits: bool
    native_fp8: bool  # False converts FP8 in software, as SM80 and SM86 must

    @property
    def label(self) -> str:
        return f"xqa_{self.kernel}_{self.mode}_{self.cache_dtype}_d{self.key_width}_r{self.rows}"

    @property
    def byte_cache(self) -> bool:
        return dtype_bytes(self.cache_dtype) == 1

    @property
    def operand_dtype(self) -> str:
        """What the 16-bit MMAs multiply. An 8-bit cache widens to fp16 exactly."""
        return "float16" if self.byte_cache else self.cache_dtype

    @property
    def partial_dtype(self) -> str:
        """Means of 8-bit values fit fp16, which halves what a merge reads."""
        return "float16" if self.byte_cache else "float32"

    @property
    def partial_bytes(self) -> int:
        """One piece's result: each row's output, and the reference and total of its softmax."""
        return self.rows * (self.value_width * dtype_bytes(self.partial_dtype) + 8)

    @property
    def row_bytes(self) -> int:
        return self.key_width * dtype_bytes(self.cache_dtype)

    @property
    def swizzle_bytes(self) -> int:
        return 128 if self.row_bytes % 128 == 0 else 64

    @property
    def tile_bytes(self) -> int:
        return self.tile_tokens * self.row_bytes

    @property
    def slot_bytes(self) -> int:
        return self.heads_per_block * self.tile_bytes

    @property
    def head_regions(self) -> dict[str, int]:
        """Shared memory holds the ring, then these for each head, then the ring's barriers."""
        return {
            "q": self.rows * self.key_width * 2,
            "p": self.rows * self.tile_tokens * 2,
            "exchange": self.rows * CONSUMER_WARPS * 4,
            "piece_weights": self.rows * MAX_MERGED_PIECES * 4,
            "row_scale": self.rows * 4,
            "row_sink": self.rows * 4,
            "row_query": self.rows * 4,
            "row_head": self.rows * 4,
            "flag": 128,
        }

    @property
    def shared_bytes(self) -> int:
        heads = self.heads_per_block * sum(self.head_regions.values())
        return max(self.slots * (self.slot_bytes + 16) + heads, self.min_shared_bytes)

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        """The function to compile, and stand-ins for its arguments."""
        from cute_kernels.attention.ampere import AmpereDecode
        from cute_kernels.attention.arguments import fake_arguments
        from cute_kernels.attention.hopper import HopperDecode

        kernel = {"hopper": HopperDecode, "ampere": AmpereDecode}[self.kernel]
        return kernel(self), fake_arguments(self)
