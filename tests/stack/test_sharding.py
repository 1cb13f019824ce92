import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from tests.attention.problems import assert_accurate, exact_result, make_problem

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("start", [0, 3])
def test_merged_shards_equal_the_whole(device, dtype, start):
    problem = make_problem("cpu", [500, 70, 0])
    exact, exact_lse, _ = exact_result(problem)
    outs, lses = [], []
    for first in range(0, 8, 2):
        shard = dict(
            page_table=problem["page_table"][:, first : first + 2],
            seq_lens=(problem["seq_lens"] - 64 * first).clamp(0, 128),
        )
        out, lse, _ = exact_result(problem | shard)
        outs.append(out.masked_fill(lse[..., None] == -torch.inf, torch.nan).to(device, dtype))
        lses.append(lse.to(device, torch.float32))
    stacked = torch.stack(outs)[..., start:], torch.stack(lses)
    for shards in (stacked, ([out[..., start:] for out in outs], lses)):
        out, lse = ck.merge_attention(*shards)
        for b in range(3):
            assert_accurate(out[b].cpu(), exact[b, :, start:])
        torch.testing.assert_close(lse.cpu(), exact_lse.float())


@pytest.mark.parametrize("start", [0, 3])
def test_sweep(device, start):
    rng = random.Random(start)
    for _ in range(48):
        shape = [rng.randint(1, 9) for _ in range(3)]
        outs = torch.randn(*shape, 8 * rng.randint(1, 64), device=device).bfloat16()[..., start:]
        lses = torch.randn(shape, device=device) * rng.choice([1, 50])
        out, lse = ck.merge_attention(outs, lses)
        assert_accurate(out, (lses.double().softmax(0)[..., None] * outs).sum(0))
        torch.testing.assert_close(lse, lses.double().logsumexp(0).float())


@pytest.mark.parametrize(
    ("outs", "lses", "name"),
    [
        ([], [], "outs"),
        (torch.zeros(2, 3, 8), torch.zeros(2, 4), "lses"),
        ([torch.zeros(3, 8), torch.zeros(4, 8)], torch.zeros(2, 3), "outs"),
    ],
)
def test_bad_arguments(outs, lses, name):
    with pytest.raises(ValueError, match=f"^{name}.*accepted"):
        ck.merge_attention(outs, lses)


def test_the_example_on_two_gloo_processes():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(ROOT),
    }
    command = [
        sys.executable,
        *launcher,
        "--nproc-per-node=2",
        ROOT / "examples/context_parallel.py",
    ]
    output = subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True, timeout=300
    )
    assert "rank 0 of 2" in output.stdout and "rank 1 of 2" in output.stdout
