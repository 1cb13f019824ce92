"""Timing: CUDA graphs of back-to-back calls that keep the L2 cold."""

import itertools
import time
from collections.abc import Callable, Sequence

import torch

COLD_BYTES = 300e6
MIN_CALLS = 8
MAX_SETS = 1024  # so inputs under 300 KB are not fully cold
REPLAYS = 9
HOST_CALLS = 400


def input_sets(nbytes: float) -> int:
    """How many distinct inputs of this size to cycle through."""
    return min(MAX_SETS, int(-(-COLD_BYTES // nbytes)))


def time_calls(calls: Sequence[Callable[[], object]], min_calls: int = MIN_CALLS) -> list[float]:
    """Microseconds for one call, from each replay of a graph that cycles through `calls`."""
    rounds = -(-min_calls // len(calls))
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph(), which collects garbage and empties the allocator's cache each time.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in list(calls) * rounds:
                call()
        finally:
            graph.capture_end()
    # The first replay only keeps the GPU busy while the host queues the others.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    pairs = itertools.pairwise(events)
    return [start.elapsed_time(stop) * 1e3 / (rounds * len(calls)) for start, stop in pairs]


def time_host(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Microseconds of host time for one eager call, in bursts too short to fill the queue."""
    samples = []
    for _ in range(REPLAYS + 1):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(HOST_CALLS):
            calls[0]()
        samples.append((time.perf_counter() - started) * 1e6 / HOST_CALLS)
    return samples[1:]
