"""The fused append: the new token goes to the cache, and into the tiles that were just loaded."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import CONSUMER_THREADS, AttentionConfig
from cute_kernels.attention.paging import find_page
from cute_kernels.attention.request import Request
from cute_kernels.attention.roles import consumer_thread, kv_head, row_tile
from cute_kernels.attention.rope import Rotation, rope_position
from cute_kernels.attention.schedule import Segment
from cute_kernels.attention.shared import SharedMemory
from cute_kernels.primitives.numeric import (
    DTYPES,
    as_storage,
    in_range,
    narrow,
    select,
    storage_type,
)
from cute_kernels.primitives.tensors import read_scale
from cute_kernels.primitives.tracing import TraceObject

KEY, VALUE = 0, 1
_ROWS_IN_FLIGHT = 8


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

    def take(self, segment: Segment) -> None:
        """Rotate Q into shared memory. The segment with the last tile also writes the cache."""
        args, request = self.args, segment.request
        is_last = (segment.stop_tile == request.tiles) & (request.length > 0)
        page = find_page(args, request, request.length - 1, is_last)
        position, heads = rope_position(args, request), args.q[request.index, 0, None, None]
        kv_heads = args.k_cache.shape[2]
        key_head = kv_heads * args.settings.group + kv_head(self.config)
        for index, channel in enumerate(self.channels):
            rotation = Rotation(args, position, channel)
            key = rotation.of(heads[key_head, None])
            value = heads[key_head + kv_heads, rotation.own]
            self._rotate_queries(heads, rotation, channel)
            for part, real in ((KEY, key), (VALUE, value.to(Float32))):
                scaled = real / self.scales[part]
                self.stored[index, part] = narrow(scaled, self.dtype, self.config.native_fp8)
        self._write_cache(request, page)

    @cute.jit
    def _rotate_queries(self, heads: cute.Tensor, rotation: Rotation, channel: Int32) -> None:
        """Rounded to their own type. Padding rows and channels are zero."""
        config, group = self.config, self.args.settings.group
        target = self.shared.operand("q", config.key_width, heads.element_type)
        for first in cutlass.range(0, config.rows, _ROWS_IN_FLIGHT, unroll=1):
            members = [row_tile(config) * config.rows + first + i for i in range(_ROWS_IN_FLIGHT)]
            values = [
                rotation.of(heads[kv_head(config) * group + cutlass.min(member, group - 1), None])
                for member in members
            ]
            for index in cutlass.range_constexpr(_ROWS_IN_FLIGHT):
                is_real = (members[index] < group) & (channel < heads.shape[1])
                value = select(is_real, values[index], 0.0).to(target.element_type)
                if channel < config.key_width:
                    target[first + index, channel] = value

    @cute.jit
    def _write_cache(self, request: Request, page: Int32) -> None:
        head = kv_head(self.config)
        keys, values = as_storage(self.args.k_cache), as_storage(self.args.v_cache)
        page_size, head_dim, _, pages = keys.shape
        slot = (request.length - 1) & (page_size - 1)
        for index in cutlass.range_constexpr(len(self.channels)):
            channel = self.channels[index]
            if (row_tile(self.config) == 0) & in_range(page, pages) & (channel < head_dim):
                keys[slot, channel, head, page] = self.stored[index, KEY]
                values[slot, channel, head, page] = self.stored[index, VALUE]

    @cute.jit
    def patch_tile(self, part: cutlass.Constexpr, slot: Int32, token: Int32) -> None:
        tile = self.shared.tile(slot, storage_type(self.dtype))
        for index in cutlass.range_constexpr(len(self.channels)):
            if self.channels[index] < self.args.q.shape[3]:
                tile[token, self.channels[index]] = self.stored[index, part]
