"""One query token a request: shapes, layouts and numerics."""

from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.reference.numeric import indexable, round_to
from tests.attention.problems import (
    BF16,
    FP8,
    FP16,
    INT8,
    check,
    device_of,
    ints,
    make_problem,
    same_bits,
)

LENGTHS = [1, 0, 63, 64, 65, 128, 129, 700, 3000]


@pytest.mark.parametrize("cache_dtype", [FP8, BF16])
@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
def test_head_sizes(backend, cache_dtype, head_dim):
    step = 16 // cache_dtype.itemsize
    for size in range(head_dim, head_dim - 64, -step):
        check(make_problem(backend, LENGTHS, head_dim=size, cache_dtype=cache_dtype))


@pytest.mark.parametrize("page_size", [8, 16, 32, 64, 128, 256])
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_page_sizes(backend, page_size, kv_layout):
    check(make_problem(backend, LENGTHS, page_size=page_size, kv_layout=kv_layout))


@pytest.mark.parametrize("group", [1, 3, 5, 12, 16, 32, 33, 64, 71])
def test_groups(backend, group):
    check(make_problem(backend, LENGTHS, group=group))


@pytest.mark.parametrize("cache_dtype", [FP8, FP16, INT8])
def test_fp16_queries(backend, cache_dtype):
    if backend == "hopper" and cache_dtype == INT8:
        with pytest.raises(ValueError, match="int8"):
            ck.xqa_decode(**make_problem(backend, LENGTHS, cache_dtype=INT8))
    else:
        check(make_problem(backend, LENGTHS, q_dtype=FP16, cache_dtype=cache_dtype))


@pytest.mark.parametrize(
    ("lengths", "kv_heads"),
    [
        ([65536] + [1024] * 31, 8),
        ([256 + 7919 * i % 8192 for i in range(64)], 8),
        ([i * 37 % 300 for i in range(333)], 4),
        ([i * 37 % 90 * (i % 3) for i in range(2500)], 2),  # each warp counts many requests
        ([9] * 700 + [30000] + [0] * 300, 8),
        ([131072], 1),  # a merge tree of two levels
        ([70000, 0, 0, 5, 70001], 1),
        ([500, 3], 300),  # more heads than blocks
        ([0, 0, 0], 2),
    ],
)
def test_batches(kernel, lengths, kv_heads):
    problem = make_problem(kernel, lengths, kv_heads=kv_heads)
    out, _ = check(problem)
    for _ in range(3):
        assert same_bits(ck.xqa_decode(**problem), out)


@pytest.mark.parametrize("cache_dtype", [FP8, BF16])
@pytest.mark.parametrize("q_size", [0.0, 1e-4, 1.0, 8.0, 2000.0])
def test_flat_and_peaked_logits(kernel, cache_dtype, q_size):
    problem = make_problem(kernel, [1, 2, 300, 4096, 131072], cache_dtype=cache_dtype)
    check(problem | {"q": problem["q"] * q_size})


def token_slot(problem, token):
    return problem["page_table"][0, token // 64].item(), token % 64


@pytest.mark.parametrize(("q_dtype", "cache_dtype"), [(BF16, FP8), (FP16, FP16), (BF16, BF16)])
@pytest.mark.parametrize("length", [128, 131072])
def test_one_dominant_token_beside_a_tail(kernel, q_dtype, cache_dtype, length):
    """The values share a sign, so that a tail which underflows or is truncated shows."""
    problem = make_problem(kernel, [length], group=8, q_dtype=q_dtype, cache_dtype=cache_dtype)
    k, v = (problem[name].float() for name in ("k_cache", "v_cache"))
    k[..., 0] = 0.0
    k[token_slot(problem, 3)][..., 0] = 16.0
    problem["q"] *= 0.1
    problem["q"][0, :, 0] = torch.linspace(5, 20, 16) * 128**0.5 / 16  # the gap between logits
    check(problem | {"k_cache": k.to(cache_dtype), "v_cache": (v / 4 + 1).to(cache_dtype)})


@pytest.mark.parametrize("q_dtype", [BF16, FP16])
@pytest.mark.parametrize("layer", range(3))
def test_real_activations(backend, q_dtype, layer):
    device = device_of(backend)
    real = torch.load(Path(__file__).parents[1] / "fixtures/activations.pt")[layer]
    queries, tokens = len(real["q"]), len(real["k"])
    check(
        dict(
            q=real["q"].to(device, q_dtype),
            k_cache=real["k"].unflatten(0, (-1, 64)).to(device),
            v_cache=real["v"].unflatten(0, (-1, 64)).to(device),
            page_table=ints(range(tokens // 64), backend).expand(queries, -1),
            seq_lens=ints(range(tokens - queries + 1, tokens + 1), backend),
            k_scale=real["k_scale"],
            v_scale=real["v_scale"],
            kernel=None if backend == "cpu" else backend,
        )
    )


@pytest.mark.parametrize("cache_dtype", [FP8, BF16])
def test_scales_as_floats_and_as_tensors(backend, cache_dtype):
    scales = dict(softmax_scale=-0.125, k_scale=0.5, v_scale=2.0, out_scale=0.25)
    problem = make_problem(backend, LENGTHS, cache_dtype=cache_dtype)
    out, _ = check(problem | scales)
    for shape in [(), (1,), (1, 1)]:
        tensors = {k: torch.full(shape, v, device=out.device) for k, v in scales.items()}
        assert same_bits(ck.xqa_decode(**problem, **tensors), out)


def test_logits_near_minus_200000(backend):
    problem = make_problem(backend, [3])
    problem["q"].fill_(128)
    for name, value in (("k_cache", -128.0), ("v_cache", 1.0)):
        problem[name] = (problem[name].float() * 0 + value).to(FP8)
    assert (check(problem)[0] == 1).all()


def test_padding_requests_get_zeros(backend):
    out, lse = check(make_problem(backend, [5, 300, 17, 0]))
    assert (out[3] == 0).all() and (lse[3] == -torch.inf).all()


def test_shuffled_pages_give_the_same_bits_as_pages_in_order(backend):
    problem = make_problem(backend, [100], head_dim=256, page_size=16)
    pages = problem["page_table"][0, :7].long()
    in_order = {n: indexable(problem[n])[pages].view(FP8) for n in ("k_cache", "v_cache")}
    in_order["page_table"] = ints([range(problem["page_table"].shape[1])], backend)
    assert same_bits(check(problem)[0], check(problem | in_order)[0])


def test_strided_views(backend):
    problem = make_problem(backend, LENGTHS)
    expected, q = ck.xqa_decode(**problem), problem["q"]
    kv = torch.stack([indexable(problem["k_cache"]), indexable(problem["v_cache"])], 1).view(FP8)
    views = dict(
        q=torch.cat([q, q], 1)[:, 16:],
        k_cache=kv[:, 0],
        v_cache=kv[:, 1],
        page_table=problem["page_table"].T.contiguous().T,
        seq_lens=problem["seq_lens"].repeat_interleave(2).view(torch.uint32)[::2],
    )
    assert same_bits(check(problem | views)[0], expected)
    misaligned = torch.nn.functional.pad(q, (1, 0))[..., 1:]
    for awkward in (misaligned, q.transpose(1, 2).contiguous().transpose(1, 2)):
        assert same_bits(ck.xqa_decode(**problem | {"q": awkward}), expected)


@pytest.mark.parametrize("out_dtype", [BF16, FP8])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (0, 1)])
def test_an_output_at_odd_offsets(backend, out_dtype, before, after):
    problem = make_problem(backend, LENGTHS, out_dtype=out_dtype)
    expected, _ = check(problem)
    padded = expected.new_zeros(*expected.shape[:-1], before + 128 + after)
    assert same_bits(ck.xqa_decode(**problem, out=padded[..., before:-after]), expected)
    assert not padded[..., :before].float().any() and not padded[..., -after:].float().any()


def test_any_stride_on_an_axis_of_size_one(backend):
    problem = make_problem(backend, [200], kv_heads=1)
    for name, axis in (("q", 0), ("k_cache", 2), ("v_cache", 2), ("page_table", 0)):
        strides = list(problem[name].stride())
        strides[axis] = 7
        problem[name] = problem[name].as_strided(problem[name].shape, strides)
    check(problem)


@pytest.mark.parametrize("cache_dtype", [FP8, BF16])
@pytest.mark.xdist_group("huge")  # one at a time, to fit the GPU's memory
def test_pages_past_2_to_the_32(kernel, cache_dtype):
    problem = make_problem(kernel, [100], cache_dtype=cache_dtype)
    expected, page = ck.xqa_decode(**problem), problem["k_cache"][0]
    first = 2**32 // page.numel() + 5
    huge = torch.empty(first + 6, *page.shape, dtype=cache_dtype, device="cuda")
    huge[first : first + 3], huge[first + 3 :] = problem["k_cache"], problem["v_cache"]
    moved = dict(k_cache=huge[:-3], v_cache=huge[3:], page_table=problem["page_table"] + first)
    assert same_bits(ck.xqa_decode(**problem | moved), expected)


def test_one_rows_nan_stays_in_that_row(backend):
    problem = make_problem(backend, [900, 900])
    clean = ck.xqa_decode(**problem)
    problem["q"][0, 3, 5] = torch.nan
    out = ck.xqa_decode(**problem)
    assert out[0, 3].isnan().all()
    out[0, 3] = clean[0, 3]
    assert same_bits(out, clean)


@pytest.mark.parametrize("out_dtype", [FP8, INT8])
def test_8_bit_output_rounds_and_saturates(backend, out_dtype):
    problem = make_problem(backend, LENGTHS, out_dtype=out_dtype, out_scale=1 / 256)
    problem["q"][0] = 0
    out, _ = check(problem)
    # With one token and a zero logit, the output is exactly V times a power of two.
    value = problem["v_cache"][problem["page_table"][0, 0].item(), 0].double()
    assert same_bits(out[0], round_to(value.repeat_interleave(8, 0) * 256, out_dtype))
    assert out[0].float().abs().max() == (448 if out_dtype == FP8 else 127)


def test_empty_batch(backend):
    problem = make_problem(backend, [5])
    empty = {name: problem[name][:0] for name in ("q", "page_table", "seq_lens")}
    out, lse = ck.xqa_decode(**problem | empty, return_lse=True)
    assert out.shape == (0, 16, 128) and lse.shape == (0, 16)
