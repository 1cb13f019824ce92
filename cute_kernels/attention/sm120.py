"""The "sm120" MLA kernel: a TMA producer and mma.sync consumers, in 99 KB of shared memory."""

from cute_kernels.attention.decode import Products
from cute_kernels.attention.fragments import Fragments
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.attention.tma import TmaDecode
from cute_kernels.attention.warp_products import WarpProducts


class Sm120Decode(TmaDecode):
    def make_products(self, fragments: Fragments, shared: SharedMemory) -> Products:
        return WarpProducts(self.config, fragments, shared)
