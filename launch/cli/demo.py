"""One paged FP8 decode, with its kernel, its error and its bandwidth."""

import torch

import cute_kernels as ck
from cute_kernels.launch.explain import make_call
from cute_kernels.reference.attention import decode

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 64, 8, 128, 64
REPEATS = 20


def _inputs(batch: int, length: int, device: str) -> tuple[torch.Tensor, ...]:
    pages = batch * length // PAGE_SIZE
    q = torch.randn(batch, Q_HEADS, HEAD_DIM, device=device, dtype=torch.bfloat16)
    caches = torch.randn(2, pages, PAGE_SIZE, KV_HEADS, HEAD_DIM, device=device, dtype=q.dtype)
    table = torch.randperm(pages, device=device).int().view(batch, -1)
    return q, *caches.to(torch.float8_e4m3fn), table, table.new_full((batch,), length)


def run_demo() -> None:
    has_gpu = torch.cuda.is_available()
    batch, length = (64, 4096) if has_gpu else (2, 512)
    inputs = _inputs(batch, length, "cuda" if has_gpu else "cpu")
    print(f"Paged FP8 decode: {batch} requests of {length} tokens, {Q_HEADS} query heads.")
    if has_gpu:
        print(f"Kernel on {torch.cuda.get_device_name()}:", ck.explain(ck.xqa_decode, *inputs))
    else:
        print("There is no GPU here. The kernels are compiled, but only the reference runs.")
        for arch in ("sm_80", "sm_90", "sm_120"):
            print(
                f"Compiled {ck.precompile(ck.xqa_decode, *inputs, arch=arch).kernel!r} for {arch}."
            )

    out = ck.xqa_decode(*inputs)
    exact = decode(make_call(ck.xqa_decode, *inputs)[1])[0]
    error = ((out - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)).max()
    cause = "" if has_gpu else ", from rounding the reference to bf16"
    print(f"Worst error against float64: {error:.2%}{cause}.")
    if has_gpu:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        ck.xqa_decode(*inputs)
        start.record()
        for _ in range(REPEATS):
            ck.xqa_decode(*inputs)
        stop.record()
        stop.synchronize()
        seconds = start.elapsed_time(stop) / 1e3 / REPEATS
        rate = 2 * inputs[1].nbytes / seconds / 1e9
        print(f"Bandwidth: {rate:,.0f} GB/s, at {seconds * 1e6:.0f} µs a call.")
