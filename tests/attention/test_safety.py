"""Graphs, streams, PDL, workspaces and corrupt device data."""

import pytest
import torch

import cute_kernels as ck
from tests.attention.problems import (
    AMPERE,
    CPU,
    as_append,
    check,
    ints,
    make_beam_problem,
    make_problem,
    same_bits,
)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def test_a_graph_captured_with_short_lengths_replays_with_long_ones(kernel):
    problem = make_problem(kernel, [30000, 700, 9000], k_scale=torch.ones(1, device="cuda"))
    long = problem["seq_lens"].clone()
    problem["seq_lens"].fill_(1)
    graph, out = capture(lambda: ck.xqa_decode(**problem))
    # Larger calls must not take the graph's workspace away.
    check(make_problem(kernel, [50000] * 3, group=32, split_size=256))
    for lengths in (long, long // 7, long * 0, long):
        problem["seq_lens"].copy_(lengths)
        problem["k_scale"].uniform_(0.5, 2)
        graph.replay()
        assert same_bits(out, check(problem)[0])


def test_pdl_changes_no_bits(kernel):
    problem = make_problem(kernel, [9000, 1, 300])
    out, _ = check(problem | {"enable_pdl": False})
    assert same_bits(ck.xqa_decode(**problem, enable_pdl=True), out)


def test_a_chain_under_pdl_sees_the_previous_launchs_output(kernel):
    problem = make_problem(kernel, [9000, 1, 300], v_scale=8.0)

    def chain(enable_pdl):
        q = problem["q"]
        for _ in range(20):
            q = ck.xqa_decode(**problem | {"q": q}, enable_pdl=enable_pdl)
        return q

    expected = chain(False)
    graph, out = capture(lambda: chain(True))
    graph.replay()
    assert same_bits(out, expected)


@pytest.mark.parametrize("graphs", [False, True])
def test_two_streams_at_once(kernel, graphs):
    problems = [make_problem(kernel, [length], kv_heads=1) for length in (9000, 14000)]
    expected = [check(problem)[0] for problem in problems]
    streams, results = [torch.cuda.Stream() for _ in problems], [[], []]
    captured = [capture(lambda p=p: ck.xqa_decode(**p)) for p in problems] if graphs else None
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # lets both queues fill, so that the launches overlap
    for _ in range(50):
        for i, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if graphs:
                    captured[i][0].replay()
                results[i].append(
                    captured[i][1].clone() if graphs else ck.xqa_decode(**problems[i])
                )
    torch.cuda.synchronize()
    assert all(same_bits(out, expected[i]) for i in range(2) for out in results[i])


def test_one_owned_workspace_serves_different_calls_uncleared(kernel):
    workspace = ck.attention_workspace()
    for options in ({"group": 32}, {"split_size": 256}, {"kv_heads": 1}, {}):
        check(make_problem(kernel, [20000, 3, 900], workspace=workspace, **options))


def test_a_small_workspace_is_refused_with_the_size_needed(kernel):
    problem = make_problem(kernel, [20000])
    needed = ck.explain(ck.xqa_decode, **problem).workspace_bytes
    with pytest.raises(ValueError, match=f"{needed} bytes"):
        ck.xqa_decode(**problem, workspace=ck.attention_workspace(nbytes=needed // 2))
    check(problem | {"workspace": ck.attention_workspace(nbytes=needed)})


def test_the_cache_is_not_copied(kernel):
    problem = make_problem(kernel, [100000], kv_layout="HND")
    ck.xqa_decode(**problem)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ck.xqa_decode(**problem)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes


@pytest.mark.parametrize("split_size", [None, 256])
def test_corrupt_lengths_and_pages_leave_other_requests_alone(backend, split_size):
    problem = make_problem(backend, [900, 300, 300, 300, 900], split_size=split_size)
    clean, _ = check(problem)
    problem["page_table"][1, :3] = ints([-7, 2**31 - 1, len(problem["k_cache"])], backend)
    problem["seq_lens"][2:4] = ints([-5, 2**31 - 1], backend)
    out = ck.xqa_decode(**problem)
    assert (out[2] == 0).all()
    good = {name: problem[name][::4] for name in ("q", "page_table", "seq_lens")}
    if split_size:
        assert same_bits(out[::4], clean[::4])
    torch.testing.assert_close(out[::4], check(problem | good)[0], rtol=0.02, atol=0.002)


def test_a_huge_unsigned_length_means_the_capacity(backend):
    problem = make_problem(backend, [128])
    problem["page_table"] = problem["page_table"][:, :2]
    huge = ints([-1], backend).view(torch.uint32)
    assert same_bits(ck.xqa_decode(**problem | {"seq_lens": huge}), check(problem)[0])


def test_an_append_to_a_wild_page_writes_nothing(backend):
    problem = as_append(make_problem(backend, [70, 70, 70]))
    problem["page_table"][:, 1] = ints([-1, len(problem["k_cache"]), 2**31 - 1], backend)
    before = [problem[name].clone() for name in ("k_cache", "v_cache")]
    ck.xqa_append_decode(**problem)
    assert same_bits(problem["k_cache"], before[0]) and same_bits(problem["v_cache"], before[1])


def test_corrupt_query_offsets_stay_inside_the_output(backend):
    problem = make_problem(backend, [100, 100, 100, 100], drafts=[2, 2, 2, 2], split_size=256)
    clean, _ = check(problem)
    problem["cu_seqlens_q"][2:] = ints([2**31 - 1, 7, 2**30], backend)
    guarded = torch.full((30, *clean.shape[1:]), 9.0, dtype=clean.dtype, device=clean.device)
    ck.xqa_decode(**problem, out=guarded[10:20])
    assert same_bits(guarded[10:12], clean[:2])
    assert (guarded[:10] == 9).all() and (guarded[20:] == 9).all()


@pytest.mark.parametrize("backend", [CPU, AMPERE])
def test_wild_beam_indices_leave_other_requests_alone(backend):
    problem = make_beam_problem(backend, [300, 300], 4, [100, 100])
    clean, _ = check(problem)
    problem["cache_indirection"][0].random_(-(2**31), 2**31)
    assert same_bits(ck.xqa_beam_decode(**problem)[1], clean[1])


def test_10000_replays_with_changing_lengths(kernel):
    problem = make_problem(kernel, [20000, 700, 9000, 3000])
    lengths, choices = problem["seq_lens"], 16
    table = (lengths * torch.rand(choices, 4, device="cuda") ** 3).int()
    expected = torch.stack([ck.xqa_decode(**problem | {"seq_lens": row}) for row in table])
    turn, mismatches = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))

    def step():
        turn.add_(7).remainder_(choices)
        lengths.copy_(table[turn][0])
        mismatches.add_((ck.xqa_decode(**problem) != expected[turn][0]).sum())

    graph, _ = capture(step)
    for _ in range(10000):
        graph.replay()
    assert mismatches.item() == 0
