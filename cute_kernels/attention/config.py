"""Everything that an attention kernel is compiled for. Plain Python: it imports no compiler."""

from dataclasses import dataclass
from typing import Any, Literal

from cute_kernels.dtypes import dtype_bytes

CONSUMER_WARPS = 4
CONSUMER_THREADS = 32 * CONSUMER_WARPS
# The share of a workspace, from its start, that holds arrival counters.
WORKSPACE_PER_COUNTER_BYTE = 256

# One warpgroup merges this many pieces of a request. More go through a tree.
MAX_MERGED_PIECES = 48

WIDE_ROWS = 64
SECTOR_CHANNELS = 16  # of a 16-bit query, in the 32 bytes that the L1 fetches at once
BARRIERS_PER_SLOT = 3
TALLY_BYTES = 4 * 32  # a word for each warp of a block

Mode = Literal["single", "drafts", "ragged", "append", "beams"]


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
    cluster: int  # blocks that share each tile, by TMA multicast
    groups: int  # consumer warpgroups: one for each KV head, or in MLA for each row tile
    blocks_per_sm: int
    min_shared_bytes: int
    softcap: bool
    fixed_splits: bool
    native_fp8: bool  # False converts FP8 in software, as SM80 and SM86 must

    @property
    def label(self) -> str:
        family = "mla" if self.latent else "xqa"
        return (
            f"{family}_{self.kernel}_{self.mode}_{self.cache_dtype}_d{self.key_width}_r{self.rows}"
        )

    @property
    def latent(self) -> bool:
        """MLA: one tile serves as K, and its first channels as V."""
        return self.value_width < self.key_width

    @property
    def wide(self) -> bool:
        """Enough rows to fill wgmma's M axis, which the compute-bound MLA kernel needs."""
        return self.rows == WIDE_ROWS

    @property
    def heads_per_block(self) -> int:
        return 1 if self.latent else self.groups

    @property
    def row_tiles_per_block(self) -> int:
        return self.groups if self.latent else 1

    @property
    def scales_rows(self) -> bool:
        """bf16 queries are brought into fp16's range, each row by its own power of two."""
        return self.q_dtype == "bfloat16" and self.byte_cache

    @property
    def score_tokens(self) -> int:
        """Four warps score 64 tokens. Where only 32 fit in shared memory, two warps sit out."""
        return max(self.tile_tokens, 64)

    @property
    def fp8_scores(self) -> bool:
        return self.q_dtype == "float8_e4m3fn" and self.kernel != "ampere"

    @property
    def q_operand_dtype(self) -> str:
        return self.q_dtype if self.fp8_scores else self.operand_dtype

    @property
    def byte_cache(self) -> bool:
        return dtype_bytes(self.cache_dtype) == 1

    @property
    def operand_dtype(self) -> str:
        """What the 16-bit MMAs multiply. An 8-bit cache widens to fp16 exactly."""
        return "float16" if self.byte_cache else self.cache_dtype

    @property
    def partial_dtype(self) -> str:
        """16 bits halve what a merge reads. Means of 8-bit values fit fp16, and MLA's are large."""
        if self.wide:
            return self.out_dtype
        return self.operand_dtype if self.byte_cache or self.latent else "float32"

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
    def value_spans(self) -> int:
        """How many of a row's swizzle spans hold V."""
        return self.value_width * dtype_bytes(self.cache_dtype) // self.swizzle_bytes

    @property
    def tile_bytes(self) -> int:
        return self.tile_tokens * self.row_bytes

    @property
    def slot_bytes(self) -> int:
        return self.heads_per_block * self.tile_bytes

    @property
    def trims_last_tile(self) -> bool:
        """One TMA box is a whole tile, so the last can slide back to end with the request.

        What then lies before its page is never read from memory.
        """
        return self.box_tokens == self.tile_tokens

    @property
    def lookahead_turns(self) -> int:
        """Sectors of the next request that a thread fetches into the L1. MLA's are too many."""
        sectors = 0 if self.latent else self.rows * self.key_width // SECTOR_CHANNELS
        return -(-sectors // CONSUMER_THREADS) + (self.mode == "append")

    @property
    def group_regions(self) -> dict[str, int]:
        """Shared memory holds the ring, these for each group, the barriers and the tally."""
        per_row = {"q": self.key_width * dtype_bytes(self.q_operand_dtype)}
        if self.wide:
            per_row["exchange"] = 2 * 4 * self.slots
        else:
            per_row["p"] = 2 * self.score_tokens
            per_row["exchange"] = 4 * CONSUMER_WARPS
            per_row["piece_weights"] = 4 * MAX_MERGED_PIECES
        per_row |= dict.fromkeys(("row_scale", "row_sink", "row_query", "row_head"), 4)
        fixed = {
            "flag": 64,
            "out_scale": 64,
            "discard": 4 * CONSUMER_THREADS * self.lookahead_turns,
        }
        return {name: self.rows * size for name, size in per_row.items()} | fixed

    @property
    def shared_bytes(self) -> int:
        groups = self.groups * sum(self.group_regions.values())
        ring = self.slots * (self.slot_bytes + 8 * BARRIERS_PER_SLOT)
        return max(ring + groups + TALLY_BYTES, self.min_shared_bytes)

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        """The function to compile, and stand-ins for its arguments."""
        from cute_kernels.attention.ampere import AmpereDecode
        from cute_kernels.attention.arguments import fake_arguments
        from cute_kernels.attention.hopper import HopperDecode
        from cute_kernels.attention.hopper_wide import WideDecode
        from cute_kernels.attention.sm120 import Sm120Decode

        hopper = WideDecode if self.wide else HopperDecode
        kernel = {"hopper": hopper, "ampere": AmpereDecode, "sm120": Sm120Decode}[self.kernel]
        return kernel(self), fake_arguments(self)
