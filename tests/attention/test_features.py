"""Windows, sinks, soft caps, drafts, appends, beams and fixed splits, each on its own."""

import pytest
import torch

import cute_kernels as ck
from tests.attention.problems import (
    AMPERE,
    BF16,
    CPU,
    FP8,
    FP16,
    as_append,
    check,
    device_of,
    ints,
    make_beam_problem,
    make_problem,
    rope_table,
    same_bits,
)


def seen_tokens(problem):
    """With Q = K = 0 and V[t] the t-th unit vector, a row's output marks the tokens it sees."""
    problem["q"].zero_()
    page_size = problem["k_cache"].shape[1]
    k, v = (problem[name].float() * 0 for name in ("k_cache", "v_cache"))
    for pages, length in zip(
        problem["page_table"].tolist(), problem["seq_lens"].tolist(), strict=True
    ):
        for token in range(length):
            if 0 <= pages[token // page_size] < len(v):
                v[pages[token // page_size], token % page_size, :, token] += 1
    out, lse = check(problem | {"k_cache": k.to(FP8), "v_cache": v.to(FP8)})
    seen = out != 0
    assert torch.equal(lse.exp().round(), seen.sum(-1).float())
    assert (seen == seen[..., :1, :]).all()
    return seen[..., 0, :].cpu()


@pytest.mark.parametrize("window", [1, 7, 64, 256, 1000, 10**12])
def test_windows(backend, window):
    check(make_problem(backend, [514, 1, 0, 64, 257, 3000], window_size=window))


def test_window_rows_start_at_their_own_slots(backend):
    seen = seen_tokens(make_problem(backend, [40], drafts=4, group=4, window_size=8))[0]
    assert [row.nonzero().flatten().tolist() for row in seen] == [
        list(range(first, first + 8)) for first in (29, 30, 31, 32)
    ]


def test_an_all_ones_mask_sees_all_seven_tokens(backend):
    mask = ints([[[-1]] * 4], backend)
    seen = seen_tokens(make_problem(backend, [7], drafts=4, group=4, draft_mask=mask))
    assert seen[..., :7].all() and not seen[..., 7:].any()


@pytest.mark.parametrize("drafts", [2, 31, 32, 33, 64])
@pytest.mark.parametrize("causal", [False, True])
def test_draft_masks_exactly(backend, drafts, causal):
    lengths = [128, 70, drafts, drafts - 1, 0]
    tree = torch.rand(len(lengths), drafts, drafts) < 0.5
    if causal:
        tree = torch.ones_like(tree).tril()
    mask = None if causal else ck.pack_draft_mask(tree).to(device_of(backend))
    seen = seen_tokens(make_problem(backend, lengths, drafts=drafts, group=9, draft_mask=mask))
    for b, length in enumerate(lengths):
        prefix = length - drafts
        expected = torch.zeros(drafts, 128, dtype=torch.bool)
        expected[:, : max(prefix, 0)] = True
        expected[:, max(prefix, 0) : length] = tree[b, :, max(-prefix, 0) :]
        expected[: max(-prefix, 0)] = False
        assert torch.equal(seen[b], expected)


@pytest.mark.parametrize("counts", [[3, 0, 1], [0, 0, 0], [1, 40, 7]])
def test_ragged_drafts(backend, counts):
    problem = make_problem(backend, [100, 50, 2000], drafts=counts, max_seqlen_q=40)
    out, lse = check(problem)
    assert (out[sum(counts) :] == 0).all() and (lse[sum(counts) :] == -torch.inf).all()
    mask = torch.randint(-(2**31), 2**31, (len(out), 2), dtype=torch.int32, device=out.device)
    check(problem | {"draft_mask": mask.view(torch.uint32)})


@pytest.mark.parametrize(("group", "drafts"), [(5, None), (6, 8)])
def test_each_row_gets_its_own_heads_sink(backend, group, drafts):
    sinks = torch.linspace(-4, 12, 2 * group, device=device_of(backend))
    sinks[0] = -torch.inf
    check(make_problem(backend, [9, 0, 5000], group=group, drafts=drafts, sinks=sinks))


def test_a_huge_sink_does_not_overflow(backend):
    sinks = torch.full((16,), 500.0, device=device_of(backend))
    out, lse = ck.xqa_decode(**make_problem(backend, [700], sinks=sinks), return_lse=True)
    assert (out == 0).all()
    torch.testing.assert_close(lse[0], sinks)


@pytest.mark.parametrize("softcap", [0, 0.5, 50.0, 1e6])
def test_soft_cap(backend, softcap):
    problem = make_problem(backend, [5, 0, 3000], softcap=softcap)
    check(problem | {"q": problem["q"] * 8})


@pytest.mark.parametrize("window", [None, 256])
def test_split_size_makes_a_request_independent_of_its_batch(backend, window):
    problem = make_problem(backend, [514, 0, 12000, 256, 3], split_size=256, window_size=window)
    out, lse = check(problem)
    for b in range(5):
        alone = {name: problem[name][b : b + 1] for name in ("q", "page_table", "seq_lens")}
        out_alone, lse_alone = ck.xqa_decode(**problem | alone, return_lse=True)
        assert same_bits(out_alone[0], out[b]) and same_bits(lse_alone[0], lse[b])


def test_split_size_makes_a_request_independent_of_others_draft_counts(kernel):
    problem = make_problem(kernel, [3000, 900], drafts=[1, 9], split_size=512)
    alone = {name: problem[name][:1] for name in ("q", "page_table", "seq_lens")}
    alone |= {"cu_seqlens_q": problem["cu_seqlens_q"][:2], "max_seqlen_q": 1}
    assert same_bits(ck.xqa_decode(**problem | alone), check(problem)[0][:1])


def test_a_merge_tree_of_three_levels(kernel):
    check(make_problem(kernel, [256 * 784 + 1, 256 * 49], kv_heads=1, split_size=256))


@pytest.mark.parametrize("cache_dtype", [FP8, BF16])
@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_append(backend, cache_dtype, style):
    lengths = [1, 0, 64, 65, 128, 129, 2500]
    for rotated, paired in [(128, False), (128, True), (20, False), (2, True)]:
        table = rope_table(2500, rotated, backend, paired=paired)
        options = dict(rope_cos_sin=table, rope_style=style, k_scale=0.3, v_scale=0.005)
        problem = as_append(make_problem(backend, lengths, cache_dtype=cache_dtype, **options))
        qkv = problem["qkv"].clone()
        check(problem)
        assert same_bits(problem["qkv"], qkv)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_append_clamps_positions_to_the_table(backend, dtype):
    info = torch.iinfo(dtype)
    positions = torch.tensor([3, -1, 10, info.max, info.min, info.max // 2 + 1], dtype=dtype)
    options = dict(rope_cos_sin=rope_table(10, 64, backend, FP16), q_dtype=FP16, head_dim=80)
    problem = make_problem(backend, [70] * 6, positions=positions.to(device_of(backend)), **options)
    check(as_append(problem))


def test_append_without_rope_equals_decode_on_the_updated_cache(backend):
    problem = as_append(make_problem(backend, [1, 300, 4000], group=40))
    out, _ = check(problem)
    q = problem.pop("qkv")[:, :80]
    assert same_bits(ck.xqa_decode(q, **problem), out)


@pytest.mark.parametrize("backend", [CPU, AMPERE])
@pytest.mark.parametrize(("beams", "group"), [(1, 8), (4, 8), (3, 5), (16, 1), (16, 7), (2, 40)])
def test_beams(backend, beams, group):
    lengths, contexts = [700, 0, 64, 130, 5], [600, 0, 64, 1, 0]
    for split_tables, window in [(False, None), (True, 150)]:
        problem = make_beam_problem(
            backend, lengths, beams, contexts, split_tables, group=group, window_size=window
        )
        check(problem)
        check(problem | {"context_lens": None})
        for name in ("seq_lens", "context_lens"):
            problem[name] = torch.nn.functional.pad(problem[name][:, None], (0, beams - 1), value=9)
        check(problem)
