"""Builds attention calls with every unused byte poisoned, and judges their results."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.launch.attention.mla import as_reference
from cute_kernels.launch.explain import make_call
from cute_kernels.reference import attention as reference
from cute_kernels.reference.numeric import indexable, round_to

FP8, INT8, FP16, BF16 = torch.float8_e4m3fn, torch.int8, torch.float16, torch.bfloat16
MAX_ERROR = 0.006
MAX_ERROR_WITH_FP8_Q = 0.03
GARBAGE_PAGES = [-1, 2**31 - 1, -(2**31), 10**6]

# A backend is "cpu" or the name of a kernel.
CPU = pytest.param("cpu")
HOPPER = pytest.param("hopper", marks=pytest.mark.hopper)
SM120 = pytest.param("sm120", marks=pytest.mark.hopper)
AMPERE = pytest.param("ampere", marks=pytest.mark.gpu)


def device_of(backend):
    return "cpu" if backend == "cpu" else "cuda"


def ints(values, backend):
    return torch.tensor(values, dtype=torch.int32, device=device_of(backend))


def random_cache(shape, dtype, device):
    values = torch.randn(shape, device=device, dtype=FP16)
    return round_to(values * (40 if dtype == INT8 else 1), dtype)


def poison(cache, unused):
    """NaN wherever the bool [pages, P] `unused` is set. int8 has none, and gets its largest."""
    indexable(cache)[unused] = 0x7F if cache.element_size() == 1 else torch.nan


def paged_table(lengths, page_size, device, starts=None):
    """A shuffled table with garbage in its unused entries, and the cache's unused slots."""
    lengths = torch.tensor(lengths)[:, None]
    starts = torch.zeros_like(lengths) if starts is None else torch.tensor(starts)[:, None]
    origins = torch.arange(int(lengths.max()) // page_size + 2) * page_size
    used = (origins < lengths) & (origins + page_size > starts)
    pages = int(used.sum()) + 1
    table = torch.tensor(GARBAGE_PAGES)[torch.randint(len(GARBAGE_PAGES), used.shape)]
    table[used] = torch.randperm(pages)[:-1]
    tokens = origins[:, None] + torch.arange(page_size)
    unused = torch.ones(pages, page_size, dtype=torch.bool)
    unused[table[used]] = ((tokens >= lengths[..., None]) | (tokens < starts[..., None]))[used]
    return table.int().to(device), unused.to(device)


def make_problem(
    backend,
    lengths,
    *,
    group=8,
    kv_heads=2,
    head_dim=128,
    page_size=64,
    q_dtype=BF16,
    cache_dtype=FP8,
    drafts=None,
    **options,
):
    """Keyword arguments for `xqa_decode`. `drafts` is a count, or a list of ragged counts."""
    device = device_of(backend)
    counts = drafts if isinstance(drafts, list) else [drafts or 1] * len(lengths)
    window = options.get("window_size") or 2**40
    starts = [max(n - count - window + 1, 0) for n, count in zip(lengths, counts, strict=True)]
    table, unused = paged_table(lengths, page_size, device, starts)
    caches = [random_cache((*unused.shape, kv_heads, head_dim), cache_dtype, device) for _ in "kv"]
    for cache in caches:
        poison(cache, unused)
    if options.get("kv_layout") == "HND":
        caches = [cache.transpose(1, 2).contiguous() for cache in caches]

    rows = (len(lengths),) if drafts is None else (len(lengths), drafts)
    if isinstance(drafts, list):
        rows = (sum(drafts) + 2,)  # two rows of padding
        options["cu_seqlens_q"] = ints([0, *drafts], backend).cumsum(0).int()
        options.setdefault("max_seqlen_q", max(*drafts, 1))
    if cache_dtype == INT8:
        options = {"k_scale": 1 / 40, "v_scale": 1 / 40} | options
    return dict(
        q=torch.randn(*rows, kv_heads * group, head_dim, device=device).to(q_dtype),
        k_cache=caches[0],
        v_cache=caches[1],
        page_table=table,
        seq_lens=ints(lengths, backend),
        kernel=None if backend == "cpu" else backend,
        **options,
    )


def as_append(problem):
    """The same problem for `xqa_append_decode`, with NaN where the new token will go."""
    problem = dict(problem)
    q, head_major = problem.pop("q"), problem.get("kv_layout") == "HND"
    caches = [
        problem[n].transpose(1, 2) if head_major else problem[n] for n in ("k_cache", "v_cache")
    ]
    page_size, kv_heads = caches[0].shape[1:3]
    new_slots = torch.zeros(caches[0].shape[:2], dtype=torch.bool)
    for row, length in zip(problem["page_table"].cpu(), problem["seq_lens"].tolist(), strict=True):
        if length:
            new_slots[row[(length - 1) // page_size], (length - 1) % page_size] = True
    for cache in caches:
        poison(cache, new_slots.to(q.device))
    new = torch.randn(len(q), 2 * kv_heads, q.shape[-1], device=q.device).to(q.dtype)
    return problem | {"qkv": torch.cat([q, new], 1)}


def rope_table(rows, rotated, backend, dtype=torch.float32, paired=False):
    angles = torch.rand(rows, rotated // 2, device=device_of(backend)) * 6.28
    return (torch.stack if paired else torch.cat)([angles.cos(), angles.sin()], -1).to(dtype)


def make_beam_problem(backend, lengths, beams, contexts=None, split_tables=False, **options):
    """Keyword arguments for `xqa_beam_decode`: random ancestry after each shared context."""
    problem = make_problem(backend, [n for n in lengths for _ in range(beams)], **options)
    batch, table = len(lengths), problem["page_table"].unflatten(0, (len(lengths), beams))
    if split_tables:
        table = torch.stack([table, table.flip(1)], 2)
    indirection = torch.randint(beams, (batch, beams, max(lengths) + 3), dtype=torch.int32)
    for b, length in enumerate(lengths):
        shared = contexts[b] if contexts else 0
        indirection[b, :, :shared] = indirection[b, 0, :shared].clone()
        indirection[b, :, length:] = 10**9
    return problem | dict(
        q=problem["q"].unflatten(0, (batch, beams)),
        page_table=table,
        seq_lens=ints(lengths, backend),
        cache_indirection=indirection.to(table.device),
        context_lens=ints(contexts, backend) if contexts else None,
    )


def make_mla_problem(backend, lengths, heads, q_dtype=BF16, cache_dtype=BF16, **options):
    """Keyword arguments for `mla_decode`."""
    options = {"softmax_scale": 576**-0.5} | options
    shape = dict(group=heads, kv_heads=1, head_dim=576)
    problem = make_problem(
        backend, lengths, q_dtype=q_dtype, cache_dtype=cache_dtype, **shape, **options
    )
    del problem["v_cache"]
    problem["kv_cache"] = problem.pop("k_cache")[:, :, 0]
    return problem


def op_for(problem):
    if "kv_cache" in problem:
        return ck.mla_decode
    if "qkv" in problem:
        return ck.xqa_append_decode
    return ck.xqa_beam_decode if "cache_indirection" in problem else ck.xqa_decode


def same_bits(first, second):
    as_bytes = [x.contiguous().view(torch.uint8) for x in (first, second)]
    return torch.equal(*as_bytes)


def by_request(problem, tensor):
    """A ragged batch's padding rows come last, as one more request."""
    if problem.get("cu_seqlens_q") is None:
        return list(tensor)
    return list(tensor.tensor_split(problem["cu_seqlens_q"][1:].tolist()))


def assert_accurate(out, exact, limit=MAX_ERROR):
    """One request's output. Where the exact result is zero, so must ours be."""
    if out.element_size() == 1:
        rounded = round_to(exact, out.dtype)
        if out.numel() == 0 or (code_of(out) - code_of(rounded)).abs().max() <= 1:
            return
        exact = exact.clamp(*((-127, 127) if out.dtype == INT8 else (-448, 448)))
        # Near zero FP8's codes are finer than the error allowed before rounding.
        near = (code_of(out) - code_of(rounded)).abs() <= 1
        out = torch.where(near, exact, out.double())
    error, size = (out.double() - exact).norm().item(), exact.norm().item()
    assert error <= limit * size, f"the error is {error / max(size, 1e-30):.3%}"


def code_of(values):
    if values.dtype == INT8:
        return values.int()
    bits = values.view(torch.uint8).int()
    return torch.where(bits > 127, 128 - bits, bits)


def assert_lse(lse, exact, fp8_q):
    """FP8 queries multiply on the FP8 tensor cores, whose sums keep 14 bits."""
    assert torch.equal(lse == -torch.inf, exact == -torch.inf)
    torch.testing.assert_close(
        lse.double(), exact, rtol=2e-3 if fp8_q else 1e-5, atol=1e-2 if fp8_q else 1e-3
    )


def exact_result(problem):
    op = op_for(problem)
    _, call = make_call(op, **problem)
    if op is ck.mla_decode:
        call = as_reference(call)
    if op is ck.xqa_append_decode:
        call = call._replace(k_cache=call.k_cache.clone(), v_cache=call.v_cache.clone())
        call = call._replace(q=reference.append(call))
    return *(reference.beam_decode if op is ck.xqa_beam_decode else reference.decode)(call), call


def check(problem):
    """Run a problem into a poisoned, guarded output, and compare it with float64."""
    exact, exact_lse, expected = exact_result(problem)
    fp8_q = expected.q.dtype == FP8
    dtype = problem.get("out_dtype") or (BF16 if fp8_q else expected.q.dtype)
    shape = (*exact.shape[:-1], exact.shape[-1] + 16)
    padded = torch.full((*shape, dtype.itemsize), 0xFF, dtype=torch.uint8, device=exact.device)
    target = padded.flatten(-2).view(dtype)[..., 8:-8]
    out, lse = op_for(problem)(**problem, out=target, return_lse=True)
    assert out is target
    assert (padded[..., :8, :] == 0xFF).all() and (padded[..., -8:, :] == 0xFF).all()
    if "qkv" in problem:
        exact, exact_lse = _check_append(problem, expected)
    for ours, theirs in zip(by_request(problem, out), by_request(problem, exact), strict=True):
        assert_accurate(ours, theirs, MAX_ERROR_WITH_FP8_Q if fp8_q else MAX_ERROR)
    assert_lse(lse, exact_lse, fp8_q)
    return out, lse


def _check_append(problem, expected):
    """V is stored exactly. A rotated K may round the other way on a near tie, in a few elements."""
    assert same_bits(problem["v_cache"], expected.v_cache)
    stored, wanted = indexable(problem["k_cache"]), indexable(expected.k_cache)
    if stored.element_size() == 2:
        stored, wanted = stored.view(torch.int16), wanted.view(torch.int16)
    distance = (stored.int() - wanted.int()).abs()
    assert distance.max() <= 1 and distance.sum() <= 2 + problem["qkv"].numel() // 2000
    return reference.decode(expected._replace(k_cache=problem["k_cache"]))
