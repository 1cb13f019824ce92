"""Which attention kernel serves a problem, with which tiles, on how many blocks."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from cute_kernels.attention.config import AttentionConfig
from cute_kernels.dtypes import dtype_bytes
from cute_kernels.launch.arch import KIB, Arch, named_arch
from cute_kernels.launch.attention.call import Problem
from cute_kernels.launch.selection import Selection, choose

ROW_BUCKETS = (8, 16, 32)
# Enough to saturate DRAM. With more in flight, some SMs starve and finish late.
RING_BYTES_PER_SM = 64 * KIB
# DRAM reaches full speed only when this many adjacent bytes are asked for together.
DRAM_RUN_BYTES = 256
MAX_BOX_TOKENS = 64


def _objection(problem: Problem, arch: Arch, kernel: str) -> str | None:
    if kernel == "hopper":
        if arch.sm != 90:
            return f"it needs sm_90, not {arch.name}"
        if problem.cache_dtype == "int8":
            return "it does not read int8 caches"
        if problem.mode == "beams":
            return "TMA cannot follow a cache indirection token by token"
    return None


def split_kernel_name(kernel: str | None, arch: Arch) -> tuple[str | None, Arch]:
    """A name like "ampere@sm_86" asks for that architecture's tiles, on any GPU."""
    if not isinstance(kernel, str) or "@" not in kernel:
        return kernel, arch
    name, _, tiles = kernel.partition("@")
    return name, named_arch(tiles)


class Tiles(NamedTuple):
    key_width: int
    value_width: int
    rows: int
    tokens: int
    groups: int
    cluster: int = 1


def _fit_ring(config: AttentionConfig, arch: Arch) -> AttentionConfig | None:
    """An SM gets two consumer warpgroups or more, to hide each other's latency, where they fit."""
    # Two blocks leave a thread 168 registers: too few to widen a latent tile beside its output.
    widens_latent = config.latent and config.byte_cache and not config.fp8_scores
    shares_sm = config.groups == 1 and not widens_latent and not config.wide
    for blocks in (2, 1) if shares_sm else (1,):
        # A latent tile is held through both products, so one more must be on its way.
        wanted = max(3 if config.latent else 2, RING_BYTES_PER_SM // blocks // config.slot_bytes)
        for slots in range(2 if blocks == 2 and config.latent else wanted, 1, -1):
            # With room for one block more, PDL places the next launch unevenly: up to 14% slower.
            padded = arch.shared_per_block(blocks + 1) + KIB
            fitted = dataclasses.replace(
                config, slots=slots, blocks_per_sm=blocks, min_shared_bytes=padded
            )
            if fitted.shared_bytes <= arch.shared_per_block(blocks):
                return fitted
    return None


def fit_tiles(
    problem: Problem, kernel: str, choices: Iterable[Tiles], tile_arch: Arch, arch: Arch
) -> AttentionConfig:
    """The first of `choices` that fits in `tile_arch`'s shared memory."""
    for tiles in choices:
        box_tokens = min(problem.page_size, tiles.tokens, MAX_BOX_TOKENS)
        config = AttentionConfig(
            kernel=kernel,
            mode=problem.mode,
            q_dtype=problem.q_dtype,
            cache_dtype=problem.cache_dtype,
            out_dtype=problem.out_dtype,
            rope_dtype=problem.rope_dtype,
            key_width=tiles.key_width,
            value_width=tiles.value_width,
            rows=tiles.rows,
            tile_tokens=tiles.tokens,
            box_tokens=0 if kernel == "ampere" else box_tokens,
            slots=0,
            cluster=tiles.cluster,
            groups=tiles.groups,
            blocks_per_sm=0,
            min_shared_bytes=0,
            softcap=problem.softcap,
            fixed_splits=problem.split_size is not None,
            native_fp8=arch.converts_fp8 and tile_arch.converts_fp8,
        )
        fitted = _fit_ring(config, tile_arch)
        if fitted is not None and fitted.shared_bytes <= arch.shared_per_block():
            return fitted
    raise ValueError(
        f"kernel={problem.kernel!r} cannot serve this call: its tiles need more shared memory "
        f"than {arch.name} has"
    )


def _rows(problem: Problem, width: int) -> int:
    # Beams with no shared prompt read nothing in common, so they gain nothing from one tile.
    apart = problem.mode == "beams" and not problem.shared_context
    wanted = problem.group * (1 if apart else problem.queries)
    buckets = ROW_BUCKETS if width <= 128 else ROW_BUCKETS[:2]
    return next((rows for rows in buckets if rows >= wanted), buckets[-1])


def _heads_per_block(problem: Problem, width: int, rows: int) -> int:
    """In NHD one head's row is short, so a block reads its neighbours' too."""
    wanted = max(1, DRAM_RUN_BYTES // (width * dtype_bytes(problem.cache_dtype)))
    # Four warpgroups leave each thread 96 registers, which only the smallest tile fits.
    roomy = rows == ROW_BUCKETS[0] and problem.mode == "single"
    return math.gcd(wanted, 4 if roomy else 2, problem.kv_heads)


def select_attention(problem: Problem, arch: Arch) -> Selection:
    forced, tile_arch = split_kernel_name(problem.kernel, arch)
    kernel, passed_over = choose(
        ("hopper", "ampere"), lambda name: _objection(problem, arch, name), forced
    )
    width = -(-problem.head_dim // 64) * 64
    rows = _rows(problem, width)
    groups = _heads_per_block(problem, width, rows) if kernel == "hopper" else 1
    row_bytes = width * dtype_bytes(problem.cache_dtype)
    # A longer tile spreads its fixed cost, but short requests pay for all of it.
    narrow = row_bytes <= (128 if groups == 1 else 64) and rows == ROW_BUCKETS[0]
    tile_tokens = 128 if kernel == "hopper" and narrow and problem.split_size is None else 64
    tiles = Tiles(width, width, rows, tile_tokens, groups)
    return Selection(kernel, fit_tiles(problem, kernel, [tiles], tile_arch, arch), passed_over)


class Grid(NamedTuple):
    row_tiles: int
    shares: int
    beams_per_tile: int
    partial_bytes: int


def plan_grid(problem: Problem, config: AttentionConfig, arch: Arch) -> Grid:
    """From shapes alone, so that a captured graph stays right for any lengths."""
    row_tiles = max(1, -(-problem.group * problem.queries // config.rows))
    row_tiles += -row_tiles % config.row_tiles_per_block
    columns = row_tiles * problem.kv_heads
    beams = 0
    tiles = -(-problem.capacity // config.tile_tokens)
    if problem.mode == "beams":
        # A row tile can start part-way through a beam's heads, at any multiple of the gcd.
        reach = config.rows + problem.group - math.gcd(config.rows, problem.group)
        beams = min(problem.queries, -(-reach // problem.group))
        tiles = (tiles + 1) * beams
    tiles_per_unit = (problem.split_size or config.tile_tokens) // config.tile_tokens
    units = problem.batch * max(1, -(-tiles // tiles_per_unit))

    blocks = arch.sm_count * config.blocks_per_sm * config.groups
    shares = _align_shares(max(1, min(blocks // columns, units)), problem.batch)
    if problem.split_size is None:
        slots = 2 * (blocks // columns) if blocks // columns > 1 else 0
    else:
        slots = units if units > problem.batch else 0
    partial_bytes = slots * columns * config.partial_bytes
    return Grid(row_tiles, shares, beams, partial_bytes)


def _align_shares(shares: int, batch: int) -> int:
    """Give up a few blocks if the cuts then fall between requests of equal length."""
    for fewer in range(shares, shares - shares // 16 - 1, -1):
        if batch % fewer == 0 or fewer % max(batch, 1) == 0:
            return fewer
    return shares
