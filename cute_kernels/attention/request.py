"""What one request asks for, read from device data and made safe, and the tiles that cover it."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.config import AttentionConfig
from cute_kernels.primitives.numeric import clamp, divide, divide_up, select
from cute_kernels.primitives.tensors import is_given

EVERY_BEAM = -1


class Request(NamedTuple):
    index: Int32  # type: ignore[assignment]
    length: Int32
    start: Int32  # the first token that any row sees
    first_query: Int32
    queries: Int32
    context: Int32  # where beams part ways; the length, without beams
    shared_tiles: Int32  # tiles over start .. context
    beam_tiles: Int32  # tiles over context .. length, for each beam
    tiles: Int32


class Tile(NamedTuple):
    """A tile's first token, and the tokens `start` .. `stop` that may be read."""

    origin: Int32
    start: Int32
    stop: Int32
    beam: Any
    shift: Any = 0  # how far the origin lies before a multiple of the tile size


def _clamp_length(args: Arguments, stored: Int32) -> Int32:
    wrapped = (stored < 0) & (args.settings.unsigned_lengths != 0)
    return select(wrapped, args.capacity, clamp(stored, 0, args.capacity))


def _tiles_over(config: AttentionConfig, start: Int32, stop: Int32) -> Int32:
    count = divide_up(stop, config.tile_tokens) - divide(start, config.tile_tokens)
    return select(start < stop, count, 0)


@cute.jit
def read_request(config: cutlass.Constexpr, args: Arguments, index: Int32) -> Request:
    settings = args.settings
    length = _clamp_length(args, args.seq_lens[index])
    first_query, queries = Int32(0), settings.queries
    if const_expr(config.mode == "ragged"):
        total = args.q.shape[1]
        first_query = clamp(args.cu_seqlens_q[index], 0, total)
        stop = clamp(args.cu_seqlens_q[index + 1], first_query, total)
        queries = cutlass.min(stop - first_query, queries)
        length = select(queries > 0, length, 0)

    first_position = length - (queries if const_expr(config.mode in ("drafts", "ragged")) else 1)
    start = cutlass.max(first_position - settings.window + 1, 0)
    context, beam_tiles = length, Int32(0)
    if const_expr(config.mode == "beams"):
        context_lens = args.context_lens
        context = start
        if is_given(context_lens):
            context = clamp(context_lens[index], start, length)
        beam_tiles = _tiles_over(config, context, length)
    shared_tiles = _tiles_over(config, start, context)
    tiles = shared_tiles + beam_tiles * settings.beams_per_tile
    return Request(
        index, length, start, first_query, queries, context, shared_tiles, beam_tiles, tiles
    )


def locate_tile(config: AttentionConfig, args: Arguments, request: Request, number: Int32) -> Tile:
    """The shared tokens come first, then the own tokens of each beam in this block's rows."""
    size = config.tile_tokens
    origin = (divide(request.start, size) + number) * size
    if config.trims_last_tile:
        shift = cutlass.max(origin + size - request.length, 0)
        return Tile(origin - shift, cutlass.max(request.start, origin), request.length, None, shift)
    if config.mode != "beams":
        return Tile(origin, request.start, request.length, None)

    shared = number < request.shared_tiles
    own = cutlass.max(number - request.shared_tiles, 0)
    turn = divide(own, cutlass.max(request.beam_tiles, 1))
    own_origin = (divide(request.context, size) + own - turn * request.beam_tiles) * size
    beam = divide(cute.arch.block_idx()[0] * config.rows, args.settings.group) + turn
    own_stop = select(beam < request.queries, request.length, 0)
    return Tile(
        select(shared, origin, own_origin),
        select(shared, request.start, request.context),
        select(shared, request.context, own_stop),
        select(shared, Int32(EVERY_BEAM), beam),
    )
