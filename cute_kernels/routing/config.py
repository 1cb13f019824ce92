"""Everything that a routing kernel is compiled for. Plain Python: it imports no compiler."""

from dataclasses import dataclass
from typing import Any


def group_lanes(groups: int) -> int:
    return 32 >> (groups - 1).bit_length()


def lane_experts(experts: int, groups: int) -> int:
    return -(-(experts // groups) // group_lanes(groups))


@dataclass(frozen=True)
class RoutingConfig:
    experts: int
    groups: int
    topk: int
    logits_dtype: str
    bias_dtype: str
    out_dtype: str
    vector: int  # elements in one load; 1 also allows any last stride

    @property
    def label(self) -> str:
        return f"noaux_tc_e{self.experts}_g{self.groups}_k{self.topk}"

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        from cute_kernels.routing.kernel import Router

        kernel = Router(self)
        return kernel, kernel.fake_arguments()
