"""Everything that the gather_tree kernels are compiled for. Plain Python: no compiler."""

from dataclasses import dataclass
from typing import Any

SEGMENT = 32  # steps that one thread walks
MAX_BEAMS = 128


def scratch_bytes_per_beam(steps: int) -> int:
    """Two words, two bytes, and two more bytes for each segment."""
    return -(-(10 + 2 * -(-steps // SEGMENT)) // 4) * 4


@dataclass(frozen=True)
class GatherTreeConfig:
    slots: int  # the beam width, rounded up to a power of two

    @property
    def label(self) -> str:
        return f"gather_tree_w{self.slots}"

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        from cute_kernels.beams.arguments import fake_arguments
        from cute_kernels.beams.kernel import GatherTree

        return GatherTree(self), fake_arguments()
