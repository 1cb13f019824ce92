import math
import random

import pytest
import torch

import cute_kernels as ck


def on(device, value):
    if isinstance(value, ck.BeamHypotheses):
        return value._make(on(device, part) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def run(device, call):
    return ck.gather_tree(**{name: on(device, value) for name, value in call.items()})


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


EXAMPLE = dict(
    output_ids=ints([[[5, 6, 10, 20, 30, 0], [5, 6, 11, 21, 31, 0]]]),
    parent_ids=ints([[[0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0]]]),
    sequence_lengths=ints([[5, 5]]),
    end_ids=ints([9]),
    input_lengths=ints([[2, 2]]),
    cum_log_probs=torch.tensor([[-3, -1.5]]),
)
POOL = ck.BeamHypotheses(
    ints([[[5, 6, 12, 0, 0, 0]]]),
    ints([[3]]),
    torch.tensor([[-2.0]]),
    torch.tensor([[-0.5]]),
    ints([1]),
    torch.tensor([False]),
)


def test_the_worked_examples(device):
    ids, _, scores = run(device, EXAMPLE)
    assert ids.tolist() == [[[5, 6, 11, 20, 31, 9], [5, 6, 10, 21, 30, 9]]]
    assert scores.tolist() == [[-1.5, -3]]
    ids, lengths, scores = run(device, EXAMPLE | {"hypotheses": POOL})
    assert ids.tolist() == [[[5, 6, 11, 20, 31, 9], [5, 6, 12, 9, 9, 9]]]
    assert lengths.tolist() == [[5, 3]] and scores.tolist() == [[-1.5, -2]]


def one_request(call, b):
    """The definition, in scalar Python: (ids, length, score) for each rank."""
    ids, parents, end = (
        call["output_ids"][b].tolist(),
        call["parent_ids"][b].tolist(),
        int(call["end_ids"][b]),
    )
    beams, steps = len(ids), len(ids[0])

    def row(name, default):
        return [default] * beams if call.get(name) is None else call[name][b].tolist()

    def trace(slot, count):
        tokens = [end] * steps
        for t in reversed(range(count)):
            tokens[t], slot = ids[slot][t], parents[slot][t]
            if not 0 <= slot < beams:
                break
        return tokens

    def norm(score, count):
        penalty = call["length_penalty"]
        return score / max(count, 1) ** (
            penalty if isinstance(penalty, float) else float(penalty[b])
        )

    def clamp(length):
        return min(max(length, 0), steps)

    lengths, scores = [clamp(n) for n in row("sequence_lengths", 0)], row("cum_log_probs", 0.0)
    if beams == 1:
        return [(ids[0], lengths[0], scores[0])]
    pool, candidates = call.get("hypotheses"), []
    for entry in range(0 if pool is None else min(pool.num_beams[b], pool.output_ids.shape[1])):
        tokens, length, score, normed = (part[b, entry].tolist() for part in pool[:4])
        candidates.append((normed, tokens, clamp(length), score))
    for k in range(0 if pool is not None and pool.is_done[b] else beams):
        if pool is None:
            tokens, prompt = trace(k, max(lengths)), row("input_lengths", 0)[k]
            ended = [t for t in range(max(prompt, 1), steps) if tokens[t] == end]
            tokens, count = tokens[: min(ended, default=steps)], lengths[k] - prompt
        else:
            tokens, count = trace(k, lengths[k]), lengths[k] - 1 + row("finished", False)[k]
        candidates.append((norm(scores[k], count), tokens, lengths[k], scores[k]))
    candidates.sort(key=lambda c: (math.isnan(c[0]), 0 if math.isnan(c[0]) else -c[0]))
    candidates += [(0, [], 0, -math.inf)] * beams
    return [((t[:n] + [end] * steps)[:steps], n, score) for _, t, n, score in candidates[:beams]]


def random_call(rng, beams, steps):
    batch = rng.randint(1, 3)

    def integers(low, high, *shape):
        return torch.randint(low, high, (batch, *shape), dtype=torch.int32)

    def scores(*shape):
        values = -torch.rand(batch, *shape) * 50
        special = torch.tensor([math.nan, -math.inf, 0.0, -0.0])[torch.randint(4, values.shape)]
        return torch.where(torch.rand_like(values) < 0.2, special, values)

    vocabulary = rng.choice([4, steps + 1, 10**6])
    parents = integers(0, beams, steps, beams).transpose(1, 2)
    wild = torch.rand(parents.shape) < rng.choice([0, 0, 1 / steps])
    parents[wild] = rng.choice([-1, beams, 256, 2**31 - 1])
    call = dict(
        output_ids=integers(0, vocabulary, beams, steps),
        parent_ids=parents,
        sequence_lengths=integers(rng.choice([-2, steps]), steps + 3, beams),
        end_ids=integers(0, 3),
        input_lengths=rng.choice([None, integers(0, steps, beams)]),
        cum_log_probs=rng.choice([None, scores(beams)]),
        length_penalty=rng.choice([0.0, 1.0, 0.7, torch.rand(batch)]),
        finished=rng.choice([None, integers(0, 2, beams).bool()]),
    )
    if rng.random() < 0.5:
        size = rng.choice([0, 1, 2 * beams])
        call["cum_log_probs"] = scores(beams)
        call["hypotheses"] = ck.BeamHypotheses(
            integers(0, vocabulary, size, steps),
            integers(-1, steps + 2, size),
            scores(size),
            scores(size) / steps,
            integers(-1, size + 2),
            torch.rand(batch) < 0.3,
        )
    return call


@pytest.mark.parametrize("beams", [1, 2, 3, 4, 16, 33, 128])
def test_sweep_with_corrupt_data(device, beams):
    rng = random.Random(beams)
    for steps in [1, 2, 31, 32, 33, 64, 65, 300, 20000 // beams] * (4 if device == "cuda" else 1):
        call = random_call(rng, beams, steps)
        result = run(device, call)
        for b in range(len(result.ids)):
            ids, lengths, scores = zip(*one_request(call, b), strict=True)
            assert result.lengths[b].tolist() == list(lengths)
            assert result.ids[b].tolist() == list(ids)
            if call["cum_log_probs"] is None:
                assert result.cum_log_probs is None
            else:
                expected = torch.tensor(scores, device=device)
                torch.testing.assert_close(
                    result.cum_log_probs[b], expected, rtol=0, atol=0, equal_nan=True
                )


@pytest.mark.gpu
def test_three_million_steps():
    """Each step's parent is the next slot, so beam k holds slot k + S - 1 - t at step t."""
    beams, steps = 3, 3_000_001
    slots = torch.arange(beams, dtype=torch.int32, device="cuda")[None, :, None].expand(
        1, -1, steps
    )
    lengths = torch.full((1, beams), steps, dtype=torch.int32, device="cuda")
    ids, _, _ = ck.gather_tree(slots, (slots + 1) % beams, lengths, lengths[:, 0])
    assert torch.equal(ids, (slots + torch.arange(steps, device="cuda").flip(0)) % beams)


def test_recovers_a_real_beam_search(device, small_llama):
    beams, prompt, new = 4, [5, 17, 3], 40
    model = small_llama.to(device)
    kept = torch.tensor([prompt] * beams, device=device)
    scores = torch.tensor([0.0] + [-math.inf] * (beams - 1), device=device)
    ids = torch.nn.functional.pad(kept, (0, new)).int()
    parents = torch.zeros_like(ids)
    for t in range(len(prompt), len(prompt) + new):
        log_probs = model(kept).logits[:, -1].float().log_softmax(-1)
        scores, best = (scores[:, None] + log_probs).flatten().topk(beams)
        parents[:, t], ids[:, t] = best // log_probs.shape[1], best % log_probs.shape[1]
        kept = torch.cat([kept[parents[:, t]], ids[:, t, None]], 1)
    assert not torch.equal(ids, kept)
    lengths = torch.full((1, beams), ids.shape[1], dtype=torch.int32, device=device)
    result = ck.gather_tree(
        ids[None], parents[None], lengths, -lengths[:, 0], cum_log_probs=scores[None]
    )
    assert torch.equal(result.ids[0], kept)


def test_an_empty_batch(device):
    ids, lengths, scores = run(device, {name: value[:0] for name, value in EXAMPLE.items()})
    assert (ids.shape, lengths.shape, scores.shape) == ((0, 2, 6), (0, 2), (0, 2))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("output_ids", {"output_ids": EXAMPLE["output_ids"].long()}),
        ("output_ids", {"output_ids": torch.zeros(1, 129, 6, dtype=torch.int32)}),
        ("parent_ids", {"parent_ids": EXAMPLE["parent_ids"][..., :5]}),
        ("end_ids", {"end_ids": 9}),
        ("length_penalty", {"length_penalty": torch.ones(2)}),
        ("finished", {"finished": EXAMPLE["input_lengths"]}),
        ("cum_log_probs", {"cum_log_probs": None, "hypotheses": POOL}),
        ("hypotheses", {"hypotheses": POOL[:3]}),
        ("hypotheses.is_done", {"hypotheses": POOL._replace(is_done=None)}),
    ],
)
def test_bad_arguments(name, change):
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*accepted"):
        ck.gather_tree(**EXAMPLE | change)
