"""The reference, against code that we did not write."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck
from tests.attention.problems import (
    BF16,
    FP8,
    INT8,
    as_append,
    exact_result,
    make_beam_problem,
    make_problem,
    rope_table,
)


def rows_of(cache, pages, length, head_major=False):
    cache = cache.double().nan_to_num()
    cache = cache.transpose(1, 2) if head_major else cache
    return cache[pages.clamp(0, len(cache) - 1)].flatten(0, 1)[:length]


def sdpa(q, k, v, mask=None, scale=None):
    """q is [T, Hq, D]; k and v are [L, Hkv, D]."""
    q, k, v = (x.double().transpose(0, 1)[None] for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def request_kv(problem, b):
    where = problem["page_table"][b], problem["seq_lens"][b], problem.get("kv_layout") == "HND"
    return rows_of(problem["k_cache"], *where), rows_of(problem["v_cache"], *where)


@pytest.mark.parametrize("cache_dtype", [FP8, INT8, BF16])
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_decode_matches_sdpa(cache_dtype, kv_layout):
    scales = dict(softmax_scale=0.125, k_scale=0.03125, v_scale=2.0, out_scale=4.0)
    problem = make_problem(
        "cpu", [1, 70, 200], group=3, cache_dtype=cache_dtype, kv_layout=kv_layout, **scales
    )
    out, lse, _ = exact_result(problem)
    for b, q in enumerate(problem["q"]):
        k, v = request_kv(problem, b)
        torch.testing.assert_close(out[b], sdpa(q[None], k / 32, v * 2, scale=0.125)[0] / 4)
        logits = torch.einsum("hd,thd->ht", q.double(), k.repeat_interleave(3, 1)) / 256
        torch.testing.assert_close(lse[b], logits.logsumexp(1))


@pytest.mark.parametrize("window", [None, 5, 50])
def test_tree_masks_and_windows_match_sdpa(window):
    drafts, length = 35, 100
    tree = (torch.rand(drafts, drafts) < 0.5) | torch.eye(drafts, dtype=torch.bool)
    problem = make_problem(
        "cpu",
        [length],
        drafts=drafts,
        window_size=window,
        draft_mask=ck.pack_draft_mask(tree[None]),
    )
    mask = torch.cat([torch.ones(drafts, length - drafts, dtype=torch.bool), tree], 1)
    if window:
        mask = mask.triu(length - drafts - window + 1)
    expected = sdpa(problem["q"][0], *request_kv(problem, 0), mask)
    torch.testing.assert_close(exact_result(problem)[0][0], expected)


def test_a_sink_is_a_key_with_a_fixed_logit_and_a_zero_value():
    sinks = torch.randn(16) * 3
    problem = make_problem("cpu", [30], sinks=sinks)
    k, v = (torch.cat([x, torch.zeros_like(x[:1])]) for x in request_kv(problem, 0))
    bias = torch.cat([torch.zeros(16, 1, 30), sinks.view(16, 1, 1)], 2).double()
    torch.testing.assert_close(exact_result(problem)[0], sdpa(problem["q"], k, v, bias))


def test_soft_cap_matches_gemma():
    from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

    problem = make_problem("cpu", [90], softcap=1.5, softmax_scale=0.25)
    module = torch.nn.Module().eval()
    module.num_key_value_groups = 8
    q, k, v = (x.double().transpose(0, 1)[None] for x in (problem["q"], *request_kv(problem, 0)))
    expected, _ = eager_attention_forward(module, q, k, v, None, scaling=0.25, softcap=1.5)
    torch.testing.assert_close(exact_result(problem)[0], expected[0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize("paired", [False, True])
def test_rope_matches_transformers(style, paired):
    from transformers.models.gpt_neox import modeling_gpt_neox as neox
    from transformers.models.gptj import modeling_gptj as gptj

    table = rope_table(50, 32, "cpu", paired=paired)
    problem = as_append(
        make_problem("cpu", [41], cache_dtype=BF16, rope_cos_sin=table, rope_style=style)
    )
    cos, sin = (x[None, None] for x in (table[40].unbind(-1) if paired else table[40].chunk(2)))
    heads = problem["qkv"][:, :18].float()
    if style == "neox":
        both = heads[:, :, None], heads[:, :, None], cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
        expected = neox.apply_rotary_pos_emb(*both)[0][0, :, 0]
    else:
        turned = gptj.apply_rotary_pos_emb(heads[:, None, :, :32], sin, cos)
        expected = torch.cat([turned[0, 0], heads[0, :, 32:]], 1)
    call = exact_result(problem)[2]
    page = problem["page_table"][0, 0]
    torch.testing.assert_close(torch.cat([call.q[0], call.k_cache[page, 40]]), expected.to(BF16))
    assert torch.equal(call.v_cache[page, 40], problem["qkv"][0, 18:])


@pytest.mark.parametrize("split_tables", [False, True])
def test_beams_match_sdpa_on_gathered_tokens(split_tables):
    problem = make_beam_problem("cpu", [77], 3, [20], split_tables, page_size=16)
    out, table = exact_result(problem)[0], problem["page_table"][0]
    tables = table.unbind(1) if split_tables else (table, table)
    k, v = (
        torch.stack([rows_of(problem[name], pages, 77) for pages in by_beam])
        for name, by_beam in zip(("k_cache", "v_cache"), tables, strict=True)
    )
    for w in range(3):
        at = problem["cache_indirection"][0, w, :77], torch.arange(77)
        torch.testing.assert_close(out[0, w], sdpa(problem["q"][0, w : w + 1], k[at], v[at])[0])


def test_pack_draft_mask():
    assert ck.pack_draft_mask(torch.ones(3, 3).tril().bool()).tolist() == [[1], [3], [7]]
    packed = ck.pack_draft_mask(torch.eye(33, dtype=torch.bool))
    assert packed.dtype == torch.int32
    assert packed[31:].tolist() == [[-(2**31), 0], [0, 1]]
    with pytest.raises(ValueError, match="mask's shape"):
        ck.pack_draft_mask(torch.ones(3, 4, dtype=torch.bool))
