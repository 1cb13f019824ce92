"""The fused append: the new token goes to the cache, and into the tiles that were just loaded."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig
from cute_kernels.attention.request import Request
from cute_kernels.attention.roles import consumer_thread, kv_head
from cute_kernels.attention.rope import RotatedElement, rope_position
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import DTYPES, as_storage, in_range, narrow, storage_type
from cute_kernels.primitives.tensors import read_scale
from cute_kernels.primitives.tracing import TraceObject

KEY, VALUE = 0, 1


class NewToken(TraceObject):
    """Each thread keeps its channels of the new K and V, as stored, until the last tile.

    The producer may read the token's slot before or after it is written. Either way the consumers
    overwrite that row of the tile, so no block waits for another.
    """

    def __init__(self, config: AttentionConfig, args: Arguments, shared: SharedMemory) -> None:
        self.config = config
        self.args = args
        self.shared = shared
        self.dtype = DTYPES[config.cache_dtype]
        self.scales = read_scale(args.k_scale), read_scale(args.v_scale)
        thread = consumer_thread()
        self.channels = [thread + first for first in range(0, config.key_width, CONSUMER_THREADS)]
        self.stored = cute.make_rmem_tensor((len(self.channels), 2), storage_type(self.dtype))

    def append(self, request: Request) -> None:
        args = self.args
        kv_heads, last_channel = args.k_cache.shape[2], args.q.shape[3] - 1
        head = kv_heads * args.settings.group + kv_head(self.config)
        page = args.page_table[request.index, (request.length - 1) >> args.settings.page_shift]
        position = rope_position(args, request)
        key, value = (args.q[request.index, 0, h, None] for h in (head, head + kv_heads))
        keys = [RotatedElement(args, key, position, channel) for channel in self.channels]
        values = [value[cutlass.min(channel, last_channel)] for channel in self.channels]
        for index in range(len(self.channels)):
            for part, real in ((KEY, keys[index].value()), (VALUE, values[index].to(Float32))):
                scaled = real / self.scales[part]
                self.stored[index, part] = narrow(scaled, self.dtype, self.config.native_fp8)
        self._write_cache(request, page)

    @cute.jit
    def _write_cache(self, request: Request, page: Int32) -> None:
        row_tile, head = cute.arch.block_idx()[0], kv_head(self.config)
        keys, values = as_storage(self.args.k_cache), as_storage(self.args.v_cache)
        page_size, head_dim, _, pages = keys.shape
        slot = (request.length - 1) & (page_size - 1)
        for index in cutlass.range_constexpr(len(self.channels)):
            channel = self.channels[index]
            if (row_tile == 0) & in_range(page, pages) & (channel < head_dim):
                keys[slot, channel, head, page] = self.stored[index, KEY]
                values[slot, channel, head, page] = self.stored[index, VALUE]

    @cute.jit
    def patch_tile(self, part: cutlass.Constexpr, slot: Int32, token: Int32) -> None:
        tile = self.shared.tile(slot, storage_type(self.dtype))
        for index in cutlass.range_constexpr(len(self.channels)):
            if self.channels[index] < self.args.q.shape[3]:
                tile[token, self.channels[index]] = self.stored[index, part]
