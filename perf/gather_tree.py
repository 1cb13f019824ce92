"""gather_tree's cases, with random parents."""

import functools
from collections.abc import Iterator

import torch

import cute_kernels as ck
from perf.case import FLOOR, OURS, Case, Contender, Entry
from perf.floor import floor
from perf.timing import input_sets, time_calls

LOOP = "PyTorch loop"


def _gather_loop(ids: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
    """Two gathers a step, on tensors that are already time-major."""
    slots = torch.arange(ids.shape[2], device=ids.device).expand(ids.shape[1:])
    traced = torch.empty_like(ids)
    for t in reversed(range(len(ids))):
        torch.gather(ids[t], 1, slots, out=traced[t])
        slots = parents[t].gather(1, slots)
    return traced.permute(1, 2, 0)


def _case(*shape: int) -> Case:
    batch, beams, steps = shape

    def contenders() -> Iterator[Entry]:
        nbytes = 8 * batch * beams * steps
        yield floor(nbytes, copies=True)
        ids, parents = (
            torch.randint(high, (input_sets(nbytes), *shape), dtype=torch.int32, device="cuda")
            for high in (50000, beams)
        )
        lengths = torch.full((batch, beams), steps, dtype=torch.int32, device="cuda")
        ends = -lengths[:, 0]
        loop = functools.partial(
            _gather_loop, ids[0].permute(2, 0, 1), parents[0].permute(2, 0, 1).long()
        )
        expected = loop()
        calls = [
            functools.partial(ck.gather_tree, *x, lengths, ends)
            for x in zip(ids, parents, strict=True)
        ]
        yield (
            OURS,
            lambda: Contender(calls, lambda result: float((result.ids != expected).float().mean())),
        )
        yield LOOP, lambda: Contender([loop], timer=functools.partial(time_calls, min_calls=1))

    name = " × ".join(f"{extent:,}" for extent in shape)
    return Case("gather_tree", name, contenders, lambda times: 4 * times[FLOOR])


CASES = [_case(64, 4, 2048), _case(8, 16, 8192)]
