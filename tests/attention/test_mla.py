import pytest
import torch

import cute_kernels as ck
from tests.attention.problems import (
    AMPERE,
    BF16,
    CPU,
    FP8,
    FP16,
    HOPPER,
    SM120,
    assert_accurate,
    check,
    exact_result,
    ints,
    make_mla_problem,
    same_bits,
)
from tests.attention.test_safety import capture

LENGTHS = [1, 0, 31, 33, 64, 65, 900]
PAIRS = [(BF16, BF16), (BF16, FP8), (FP8, FP8)]
every_backend = pytest.mark.parametrize("backend", [CPU, HOPPER, SM120, AMPERE])
every_kernel = pytest.mark.parametrize("kernel", [HOPPER, SM120, AMPERE])
every_pair = pytest.mark.parametrize("dtypes", PAIRS, ids=["bf16", "mixed", "fp8"])


def test_the_reference_matches_deepseeks_unabsorbed_attention():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    heads, tokens, drafts = 4, 40, 3
    config = DeepseekV3Config(
        hidden_size=96,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=48,
        rope_interleave=False,
    )
    config._attn_implementation = "eager"
    layer = deepseek.DeepseekV3Attention(config, 0).double().requires_grad_(False)
    layer.q_b_proj.weight *= 8  # sharp enough for a wrong scale to show
    hidden = torch.randn(1, tokens, 96, dtype=torch.float64)
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(hidden, torch.arange(tokens)[None])
    causal = torch.full((1, 1, tokens, tokens), -torch.inf, dtype=torch.float64).triu(1)
    expected = layer(hidden, angles, causal)[0][0, -drafts:]

    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden))).view(1, tokens, heads, -1)
    q_plain, q_rope = q.transpose(1, 2).split([128, 64], -1)
    latent, k_rope = layer.kv_a_proj_with_mqa(hidden).split([512, 64], -1)
    q_rope, k_rope = deepseek.apply_rotary_pos_emb(q_rope, k_rope[:, None], *angles)
    up_k, up_v = layer.kv_b_proj.weight.view(heads, 256, 512).split(128, 1)
    out = ck.mla_decode(
        torch.cat([q_plain @ up_k, q_rope], -1).transpose(1, 2)[:, -drafts:].half(),
        torch.cat([layer.kv_a_layernorm(latent), k_rope[:, 0]], -1).view(-1, 8, 576).half(),
        ints([range(5)], "cpu"),
        ints([tokens], "cpu"),
        softmax_scale=192**-0.5,
    )
    ours = layer.o_proj(torch.einsum("thc,hdc->thd", out[0].double(), up_v).flatten(1))
    assert (ours - expected).norm() < 2e-3 * expected.norm()


@every_backend
@every_pair
@pytest.mark.parametrize("heads", [(1, 8), (9, 16), (32,), (33, 64, 128)], ids=str)
def test_heads(backend, dtypes, heads):
    for count in heads:
        check(make_mla_problem(backend, LENGTHS, count, *dtypes))


@every_backend
@pytest.mark.parametrize(
    ("dtypes", "heads", "drafts"),
    [((FP16, FP16), 24, 3), ((FP16, FP8), 5, 2), ((FP8, FP8), 128, 2)],
)
def test_causal_queries_on_small_pages(backend, dtypes, heads, drafts):
    check(make_mla_problem(backend, LENGTHS, heads, *dtypes, drafts=drafts, page_size=16))


@every_kernel
@every_pair
@pytest.mark.parametrize("heads", [16, 128])
def test_long_and_uneven_batches(kernel, dtypes, heads):
    for lengths, size in [([131072], 1), ([20000] + [i * 53 % 400 for i in range(70)], 4)]:
        problem = make_mla_problem(kernel, lengths, heads, *dtypes, q_scale=size)
        out, _ = check(problem)
        assert same_bits(ck.mla_decode(**problem, enable_pdl=False), out)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [BF16, FP8])
@pytest.mark.parametrize(
    ("heads", "drafts", "page_size"), [(70, None, 8), (96, 2, 32), (50, 5, 256)]
)
def test_row_tiles_alone_and_in_pairs(dtype, heads, drafts, page_size):
    """Requests come in one piece, a few and many, and outnumber the blocks."""
    lengths = [i * 97 % 700 * (i % 3) for i in range(150)] + [40000, 3000]
    shape = dict(drafts=drafts, page_size=page_size, kv_scale=0.5)
    check(make_mla_problem("hopper", lengths, heads, dtype, dtype, **shape))


@every_kernel
@every_pair
@pytest.mark.parametrize("heads", [16, 128])
def test_a_long_sum_of_one_sign_is_not_truncated(kernel, dtypes, heads):
    problem = make_mla_problem(kernel, [65536], heads, *dtypes, q_scale=0.25, split_size=65536)
    problem["kv_cache"] = (problem["kv_cache"].float() / 4 + 1).to(dtypes[1])
    assert_accurate(ck.mla_decode(**problem), exact_result(problem)[0])


@pytest.mark.hopper
@every_pair
@pytest.mark.parametrize("tiles", ["ampere@sm_80", "ampere@sm_86"])
def test_other_architectures_tiles(dtypes, tiles):
    check(make_mla_problem(tiles, LENGTHS, 40, *dtypes))


@every_backend
def test_scales_and_cache_views(backend):
    scales = dict(softmax_scale=0.125, q_scale=0.5, kv_scale=0.25)
    problem = make_mla_problem(backend, [70, 300], 16, FP8, FP8, page_size=128, **scales)
    out, _ = check(problem)
    tensors = {name: torch.tensor([value], device=out.device) for name, value in scales.items()}
    for axis in (1, 2):
        view = {"kv_cache": problem["kv_cache"].unsqueeze(axis)}
        assert same_bits(ck.mla_decode(**problem | tensors | view), out)


def test_each_scale_has_its_place():
    problem = make_mla_problem("cpu", [70], 4, softmax_scale=0.125)
    plain = exact_result(problem | {"softmax_scale": 0.125 / 8})[0]
    scaled = exact_result(problem | {"q_scale": 0.5, "kv_scale": 0.25})[0]
    torch.testing.assert_close(scaled, plain / 4)


@every_kernel
@pytest.mark.parametrize(("heads", "dtype"), [(16, BF16), (64, BF16), (128, FP8)])
def test_split_size_and_corrupt_neighbours(kernel, heads, dtype):
    problem = make_mla_problem(kernel, [2500, 300, 300, 700], heads, dtype, dtype, split_size=256)
    clean, _ = check(problem)
    problem["page_table"][1, :2] = ints([-7, 2**31 - 1], kernel)
    problem["seq_lens"][2] = 2**31 - 1
    assert same_bits(ck.mla_decode(**problem)[::3], clean[::3])


@every_kernel
@pytest.mark.parametrize("heads", [16, 128])
def test_a_graph_captured_with_short_lengths_replays_with_long_ones(kernel, heads):
    problem = make_mla_problem(kernel, [9000, 700], heads)
    long = problem["seq_lens"].clone()
    problem["seq_lens"].fill_(1)
    graph, out = capture(lambda: ck.mla_decode(**problem))
    for lengths in (long, long // 7):
        problem["seq_lens"].copy_(lengths)
        graph.replay()
        assert same_bits(out, check(problem)[0])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[..., :512]),
        ("q", lambda q: q.repeat(1, 9, 1)),
        ("q", lambda q: q.float()),
        ("kv_cache", lambda cache: cache.half()),
        ("kv_cache", lambda cache: cache[:, :24]),
        ("kv_cache", lambda cache: cache.unflatten(1, (2, 32))),
        ("softmax_scale", lambda _: None),
        ("seq_lens", lambda lengths: lengths.long()),
        ("out", lambda _: torch.empty(1, 16, 520, dtype=BF16)[..., 2:514]),
    ],
)
def test_bad_arguments(name, change):
    problem = make_mla_problem("cpu", [70], 16)
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*accepted"):
        ck.mla_decode(**problem | {name: change(problem.get(name))})
