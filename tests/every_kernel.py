"""Launches each kernel on a small problem, for compute-sanitizer: `make sanitize`.

Arguments pick a part of the list: `3 8` is the fourth of eight.
"""

import sys

import torch

import cute_kernels as ck
from perf.wkv import model_like_inputs
from tests.attention import problems as p
from tests.calls import NAMES, example

LENGTHS = [1, 0, 70, 900]


def attention_problems():
    for kernel in ("hopper", "ampere"):
        yield lambda k=kernel: p.make_problem(k, LENGTHS, window_size=600)
        yield lambda k=kernel: p.make_problem(k, LENGTHS, drafts=[1, 0, 4, 3], page_size=16)
        yield lambda k=kernel: p.as_append(p.make_problem(k, LENGTHS, head_dim=48, kv_heads=4))
    for kernel in ("hopper", "sm120", "ampere"):
        yield lambda k=kernel: p.make_mla_problem(k, LENGTHS, 16)
        yield lambda k=kernel: p.make_mla_problem(k, LENGTHS, 32, p.FP8, p.FP8)
    for heads, dtype in ((40, p.BF16), (128, p.BF16), (128, p.FP8)):
        yield lambda h=heads, d=dtype: p.make_mla_problem("hopper", LENGTHS, h, d, d)
    # More requests than blocks, so that each block looks ahead.
    many = [i % 3 * 40 for i in range(150)]
    table = p.rope_table(80, 128, "cuda")
    yield lambda: p.as_append(p.make_problem("hopper", many, rope_cos_sin=table))


def attend_with_wild_data(problem):
    p.op_for(problem)(**problem)
    problem["seq_lens"][:2] = p.ints([2**31 - 1, -3], "cuda")
    p.op_for(problem)(**problem)


def with_options(name, **options):
    op, call = example(name, "cuda")
    op(**call | options)


def prefill(heads):
    inputs = model_like_inputs((1, 55), heads, p.FP16, "cuda")
    ck.rwkv7_wkv(torch.zeros(1, heads, 64, 64, device="cuda"), *inputs)


def launches():
    yield from (lambda make=make: attend_with_wild_data(make()) for make in attention_problems())
    yield from (lambda name=name: with_options(name) for name in NAMES)
    yield from (lambda k=k: with_options("rwkv7_wkv", kernel=k) for k in ("step", "long"))
    yield from (lambda heads=heads: prefill(heads) for heads in (2, 96))
    yield from (lambda n=n: ck.rms_norm(torch.ones(3, n, device="cuda")) for n in (4097, 40000))


if __name__ == "__main__":
    part, parts = map(int, sys.argv[1:] or (0, 1))
    chosen = list(launches())[part::parts]
    for launch in chosen:
        launch()
    torch.cuda.synchronize()
    print(f"ran {len(chosen)} problems")
