"""From a token to its page."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from cute_kernels.attention.arguments import Arguments
from cute_kernels.attention.request import Request, Tile
from cute_kernels.primitives.numeric import divide, divide_up, in_range
from cute_kernels.primitives.sync import prefetch_to_l2

NO_PAGE = -1
_LINE_ENTRIES = 32
_SECTOR_ENTRIES = 8
_LINES_PER_BLOCK = 16


@cute.jit
def find_page(args: Arguments, request: Request, token: Int32, wanted: Boolean) -> Int32:
    """The id as stored, which may be out of range, or NO_PAGE where not `wanted`."""
    page = Int32(NO_PAGE)
    if wanted:
        page = args.page_table[request.index, token >> args.settings.page_shift]
    return page


@cute.jit
def find_beam(
    args: Arguments, request: Request, tile: Tile, token: Int32, wanted: Boolean
) -> Int32:
    """The beam whose pages hold this token. Shared tokens go by the first beam."""
    beam = Int32(-1)
    if wanted:
        beam = args.indirection[request.index, cutlass.max(tile.beam, 0), token]
    return beam


@cute.jit
def find_beam_pages(
    args: Arguments, request: Request, token: Int32, beam: Int32
) -> tuple[Int32, Int32]:
    table = args.page_table
    key_page, value_page = Int32(NO_PAGE), Int32(NO_PAGE)
    if in_range(beam, table.shape[1]):
        column = token >> args.settings.page_shift
        key_page = table[request.index, beam, 0, column]
        value_page = table[request.index, beam, table.shape[2] - 1, column]
    return key_page, value_page


def _prefetch(tensor: cute.Tensor, coordinate: object) -> None:
    prefetch_to_l2(tensor.iterator + cute.crd2idx(coordinate, tensor.layout))


@cute.jit
def prefetch_tables(args: Arguments) -> None:
    """Lengths, pages and tiles are three dependent reads. Start the first two early."""
    thread, table = cute.arch.thread_idx()[0], args.page_table
    if thread * _LINE_ENTRIES < args.seq_lens.shape[0]:
        _prefetch(args.seq_lens, thread * _LINE_ENTRIES)
    if const_expr(cute.rank(table) == 2):
        _, head, share = cute.arch.block_idx()
        line = (share * cute.arch.grid_dim()[1] + head) * _LINES_PER_BLOCK + thread
        lines_per_row = cutlass.max(divide_up(table.shape[1], _LINE_ENTRIES), 1)
        row = divide(line, lines_per_row)
        if (thread < _LINES_PER_BLOCK) & (row < table.shape[0]):
            _prefetch(table, (row, (line - row * lines_per_row) * _LINE_ENTRIES))


def likely_request(args: Arguments) -> Int32:
    """This block's first request, if all are equally long."""
    return divide(cute.arch.block_idx()[2] * args.seq_lens.shape[0], args.settings.shares)


@cute.jit
def warm_page_table(args: Arguments) -> Int32:
    """Read the start of the row that this block probably needs, while the lengths are on their way.

    The producer's first lookup then hits the L1.
    """
    table, entry = args.page_table, Int32(0)
    if const_expr(cute.rank(table) == 2):
        row = likely_request(args)
        column = cute.arch.thread_idx()[0] * _SECTOR_ENTRIES
        if (column < table.shape[1]) & in_range(row, table.shape[0]):
            entry = table[row, column]
    return entry
