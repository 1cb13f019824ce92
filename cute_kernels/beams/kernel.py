"""gather_tree as four launches, chained by PDL. One beam needs only the last."""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from cute_kernels.beams.arguments import Arguments, beam_length, scratch_of
from cute_kernels.beams.config import GatherTreeConfig
from cute_kernels.beams.ranking import Ranking
from cute_kernels.beams.trace import TILE_THREADS, Scan, TimeTile, scan_ranges, tile_steps
from cute_kernels.primitives.numeric import divide, divide_up
from cute_kernels.primitives.sync import wait_for_previous_kernel
from cute_kernels.primitives.tensors import is_given

_FILL_THREADS = 256
_FILL_STEPS = 8 * _FILL_THREADS


class GatherTree:
    def __init__(self, config: GatherTreeConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, args: Arguments, stream: cuda.CUstream) -> None:
        config = self.config
        batch, beams, steps = args.ids.shape
        launch = {"use_pdl": args.pdl, "stream": stream}
        if const_expr(config.slots > 1):
            tiles = {
                "grid": [batch * cute.ceil_div(steps, tile_steps(config))],
                "block": [TILE_THREADS],
            }
            self.summarise(args).launch(**tiles, **launch)
            self.plan(args).launch(
                grid=[batch], block=[config.slots * scan_ranges(config)], **launch
            )
            self.emit(args).launch(**tiles, **launch)
        blocks = batch * beams * cute.ceil_div(steps, _FILL_STEPS)
        self.fill(args).launch(grid=[blocks], block=[_FILL_THREADS], **launch)

    @cute.kernel
    def summarise(self, args: Arguments) -> None:
        tile = TimeTile(self.config, args)
        wait_for_previous_kernel()
        tile.summarise()

    @cute.kernel
    def plan(self, args: Arguments) -> None:
        wait_for_previous_kernel()
        request = cute.arch.block_idx()[0]
        Scan(self.config, args, request).run()
        Ranking(self.config, args, request).run()

    @cute.kernel
    def emit(self, args: Arguments) -> None:
        tile = TimeTile(self.config, args)
        wait_for_previous_kernel()
        tile.emit()

    @cute.kernel
    def fill(self, args: Arguments) -> None:
        """Whatever was not traced: end tokens, and rows that are plain copies."""
        _, beams, steps = args.ids.shape
        block, tiles = cute.arch.block_idx()[0], divide_up(steps, _FILL_STEPS)
        row = divide(block, tiles)
        request = divide(row, beams)
        rank = row - request * beams
        first = (block - row * tiles) * _FILL_STEPS + cute.arch.thread_idx()[0]
        out = args.out_ids[request, rank, None]
        wait_for_previous_kernel()

        if const_expr(self.config.slots == 1):
            _copy_steps(args.ids[request, 0, None], out, first, steps)
            out_lengths, out_scores = args.out_lengths, args.out_scores
            if first == 0:
                out_lengths[request, 0] = beam_length(args, request, Int32(0))
                if is_given(out_scores):
                    out_scores[request, 0] = args.scores[request, 0]
        else:
            scratch = scratch_of(args, request)
            source, cut, end = scratch.source[rank], scratch.cut[rank], args.end_ids[request]
            if source >= beams:
                _copy_steps(args.pool_ids[request, source - beams, None], out, first, cut)
            for offset in cutlass.range_constexpr(0, _FILL_STEPS, _FILL_THREADS):
                if (first + offset >= cut) & (first + offset < steps):
                    out[first + offset] = end


@cute.jit
def _copy_steps(source: cute.Tensor, target: cute.Tensor, first: Int32, stop: Int32) -> None:
    steps = [first + offset for offset in range(0, _FILL_STEPS, _FILL_THREADS)]
    tokens = [source[cutlass.min(step, source.shape[0] - 1)] for step in steps]
    for index in cutlass.range_constexpr(len(steps)):
        if steps[index] < stop:
            target[steps[index]] = tokens[index]
