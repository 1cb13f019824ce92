"""Everything that the shard-merging kernel is compiled for. Plain Python: no compiler."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MergeConfig:
    dtype: str
    rank: int  # of `out`
    vector: int  # elements in one access; 1 also allows any last stride

    @property
    def label(self) -> str:
        return f"merge_attention_{self.dtype}_v{self.vector}"

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        from cute_kernels.sharding.kernel import MergeShards

        kernel = MergeShards(self)
        return kernel, kernel.fake_arguments()
