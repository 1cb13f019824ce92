"""Features in combination, against float64.

A seed fixes what selects a compiled kernel; the calls under it vary everything else.
"""

import random

import pytest
import torch

from tests.attention.problems import (
    AMPERE,
    BF16,
    CPU,
    FP8,
    FP16,
    HOPPER,
    INT8,
    SM120,
    as_append,
    check,
    device_of,
    make_beam_problem,
    make_mla_problem,
    make_problem,
    rope_table,
)

MODES = ["single", "drafts", "ragged", "append", "beams"]
TILES = [f"ampere@sm_{sm}" for sm in (80, 86, 89, 90, 100, 120)]


def static_choices(rng, backend, seed):
    q_dtype = rng.choice([FP16, BF16])
    caches = [FP8, q_dtype] + ([] if backend == "hopper" else [INT8])
    return dict(
        mode=MODES[seed % (4 if backend == "hopper" else 5)],
        q_dtype=q_dtype,
        cache_dtype=caches[seed // 2 % len(caches)],
        out_dtype=rng.choice([None, None, None, FP8, INT8]),
        width=rng.choice([64, 128, 128, 192, 256]),
        group=rng.choice([1, 2, 3, 4, 7, 8, 16, 24, 64]),
        queries=rng.choice([1, 2, 3, 4, 8, 16]),
        page_size=rng.choice([8, 16, 32, 64, 128, 256]),
        softcap=rng.choice([None, None, 20.0]),
        split_size=rng.choice([None, None, None, 256, 768]),
    )


def random_lengths(rng):
    return [
        rng.choice([0, 1, 64, 128, *rng.sample(range(300), 3), rng.randrange(2500)])
        for _ in range(rng.randint(1, 5))
    ]


def random_problem(rng, backend, mode, width, queries, **options):
    device, lengths = device_of(backend), random_lengths(rng)
    head_dim = width - rng.randrange(0, 48, 16 // options["cache_dtype"].itemsize)
    kv_heads = rng.choice([1, 2, 3])
    options |= dict(
        head_dim=head_dim,
        kv_heads=kv_heads,
        kv_layout=rng.choice(["NHD", "HND"]),
        window_size=rng.choice([None, None, rng.randint(1, 600)]),
        softmax_scale=rng.choice([None, 0.3]),
    )
    if rng.random() < 0.4:
        options["sinks"] = torch.randn(kv_heads * options["group"], device=device) * 2
    if options["out_dtype"]:
        options["out_scale"] = torch.tensor(0.05, device=device)

    if mode == "beams":
        contexts = [rng.randint(0, length) for length in lengths]
        return make_beam_problem(backend, lengths, queries, contexts, rng.random() < 0.5, **options)
    if mode == "append":
        table = rope_table(
            2500, rng.randrange(2, head_dim + 1, 2), backend, paired=rng.random() < 0.5
        )
        style = rng.choice(["neox", "gptj"])
        return as_append(
            make_problem(backend, lengths, rope_cos_sin=table, rope_style=style, **options)
        )
    if mode == "ragged":
        options |= dict(drafts=[rng.randint(0, queries) for _ in lengths], max_seqlen_q=queries)
    elif mode == "drafts":
        options["drafts"] = queries
    problem = make_problem(backend, lengths, **options)
    if mode != "single" and rng.random() < 0.6:
        shape = (*problem["q"].shape[:-2], 1)
        problem["draft_mask"] = torch.randint(2**31, shape, dtype=torch.int32, device=device)
    return problem


def sweep(backend, seed, calls):
    rng = random.Random(f"{backend} {seed}")
    choices = static_choices(rng, backend, seed)
    for _ in range(calls):
        check(random_problem(rng, backend, **choices))


@pytest.mark.parametrize("seed", range(20))
def test_reference(seed):
    sweep("cpu", seed, calls=2)


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(32))
def test_hopper(seed):
    sweep("hopper", seed, calls=16)


@pytest.mark.hopper  # the one GPU with room for every architecture's tiles
@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize("seed", range(6))
def test_ampere(tiles, seed):
    sweep(tiles, seed + TILES.index(tiles), calls=16)


@pytest.mark.parametrize("backend", [CPU, HOPPER, SM120, AMPERE])
@pytest.mark.parametrize("seed", range(4))
def test_mla(backend, seed):
    rng = random.Random(f"{backend} {seed}")
    dtypes = [(FP16, FP16), (FP8, FP8), (FP16, FP8), (BF16, BF16)][seed]
    options = dict(page_size=2 ** rng.randint(3, 8), split_size=rng.choice([None, None, 512]))
    for _ in range(1 if backend == "cpu" else 18):
        heads = rng.randint(33, 128) if seed < 2 else rng.randint(9, 16)
        options["drafts"] = rng.randint(1, 3) if seed == 0 else None
        options |= dict(q_scale=rng.uniform(0.5, 2), kv_scale=rng.uniform(0.5, 1))
        check(make_mla_problem(backend, random_lengths(rng), heads, *dtypes, **options))
