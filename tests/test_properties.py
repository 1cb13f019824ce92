"""Laws that the operators obey for any input, checked on the references."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.launch.checks import OverlapGuard
from cute_kernels.launch.rmsnorm import NormCall
from cute_kernels.reference.merge import merge
from cute_kernels.reference.wkv import recur
from perf.wkv import model_like_inputs
from tests.attention.problems import exact_result, make_problem

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@quick
@given(st.integers(1, 200), st.integers(0, 12), st.integers(1, 5))
def test_attention_over_two_shards_merges_into_the_whole(length, cut, group):
    problem = make_problem("cpu", [length], group=group, head_dim=16, page_size=16)
    table, lengths = problem["page_table"], problem["seq_lens"]
    shards = [(table[:, :cut], lengths), (table[:, cut:], lengths - 16 * cut)]
    parts = [exact_result(problem | {"page_table": t, "seq_lens": n})[:2] for t, n in shards]
    merged = merge(*map(torch.stack, zip(*parts, strict=True)))
    torch.testing.assert_close(merged, exact_result(problem)[:2])


@quick
@given(st.integers(0, 90), st.integers(1, 6), st.none() | st.integers(1, 40))
def test_causal_drafts_equal_single_steps(length, drafts, window):
    problem = make_problem("cpu", [length], drafts=drafts, head_dim=16, window_size=window)
    out = exact_result(problem)[0]
    for i in range(drafts):
        step = {"q": problem["q"][:, i], "seq_lens": problem["seq_lens"] - (drafts - 1 - i)}
        torch.testing.assert_close(exact_result(problem | step)[0], out[:, i])


@quick
@given(st.integers(1, 300), st.integers(-20, 20))
def test_rms_norm_ignores_the_scale_of_its_input(width, exponent):
    x = torch.randn(3, width)
    torch.testing.assert_close(ck.rms_norm(x * 2.0**exponent, eps=0.0), ck.rms_norm(x, eps=0.0))


@quick
@given(st.data(), st.integers(1, 8), st.integers(2, 8))
def test_routing_picks_distinct_experts_whatever_the_floats(data, groups, size):
    floats = st.lists(st.floats(width=32), min_size=groups * size, max_size=groups * size)
    kept = data.draw(st.integers(1, groups))
    topk = data.draw(st.integers(1, min(32, kept * size)))
    logits, bias = torch.tensor([data.draw(floats)]), torch.tensor(data.draw(floats))
    weights, ids = ck.noaux_tc(logits, bias, groups, kept, topk, 1.0)
    assert len(ids.unique()) == topk and len((ids // size).unique()) <= kept
    assert (weights >= 0).all() and weights.sum() <= 1 + 1e-5


@quick
@given(st.integers(0, 9), st.integers(0, 9))
def test_wkv_may_be_split_anywhere(first, second):
    state, inputs = (
        torch.randn(1, 1, 64, 64),
        model_like_inputs((1, first + second), 1, torch.float32, "cpu"),
    )
    head, middle = recur(state, *(x[:, :first] for x in inputs))
    tail, final = recur(middle, *(x[:, first:] for x in inputs))
    torch.testing.assert_close((torch.cat([head, tail], 1), final), recur(state, *inputs))


@settings(quick, max_examples=400)
@given(st.tuples(*[st.integers(0, 12)] * 6), st.integers(1, 3), st.integers(1, 4))
def test_views_that_share_an_element_are_always_refused(numbers, rows, columns):
    memory = torch.arange(100)
    x, out = (
        memory.as_strided((rows, columns), numbers[i : i + 2], numbers[i + 2]) for i in (0, 3)
    )
    call = NormCall(x, None, 0.0, 0.0, out, 1.0, None)
    try:
        OverlapGuard(call, ["out"]).check(call)
    except ValueError:
        return
    assert not torch.isin(x.reshape(-1), out.reshape(-1)).any()
