"""Which MLA kernel serves a problem, and with which tiles."""

from cute_kernels.attention.config import WIDE_ROWS
from cute_kernels.launch.arch import ARCHS, Arch
from cute_kernels.launch.attention.call import Problem
from cute_kernels.launch.attention.tiling import Tiles, fit_tiles, split_kernel_name
from cute_kernels.launch.selection import Selection, choose

KEY_WIDTH, VALUE_WIDTH = 576, 512


def _objection(arch: Arch, kernel: str, forced: str | None) -> str | None:
    if kernel == "hopper" and arch.sm != 90:
        return f"it needs sm_90, not {arch.name}"
    if kernel == "sm120" and arch.sm < 90:
        return f"it needs TMA, which {arch.name} lacks"
    if kernel == "sm120" and arch.sm < 120 and forced is None:
        return "its tiles are sized for sm_120"
    return None


def _tiles(problem: Problem, kernel: str) -> list[Tiles]:
    """From the best to the smallest, as (rows, tokens, consumer warpgroups[, cluster])."""
    wanted = problem.group * problem.queries
    shapes: list[tuple[int, ...]] = []
    if kernel == "hopper":
        if wanted > 32 and problem.q_dtype == problem.cache_dtype:
            # Each block of a pair loads half of a page's tokens, and a swizzle spans eight.
            paired = -(-wanted // WIDE_ROWS) % 2 == 0 and problem.page_size >= 16
            shapes.append((WIDE_ROWS, 64, 1, 2 if paired else 1))
        if wanted > 16:
            shapes.append((16, 64, 2))
    rows = 16 if wanted > 8 else 8
    shapes += [(rows, 64, 1), (rows, 32, 1)]
    return [Tiles(KEY_WIDTH, VALUE_WIDTH, *shape) for shape in shapes]


def select_mla(problem: Problem, arch: Arch) -> Selection:
    forced, tile_arch = split_kernel_name(problem.kernel, arch)
    kernel, passed_over = choose(
        ("hopper", "sm120", "ampere"), lambda name: _objection(arch, name, forced), forced
    )
    if kernel == "sm120":
        tile_arch = ARCHS["sm_120"]
    config = fit_tiles(problem, kernel, _tiles(problem, kernel), tile_arch, arch)
    return Selection(kernel, config, passed_over)
