"""gather_tree's tensors, and the scratch memory through which its launches talk."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from cute_kernels.beams.config import SEGMENT
from cute_kernels.primitives.numeric import clamp
from cute_kernels.primitives.tensors import fake_tensor

# Stands for a slot where the chain of parents is broken, and for a rank that is not returned.
NONE = 255
MISSING = -1


class Arguments(NamedTuple):
    """An absent tensor is empty."""

    ids: cute.Tensor
    parents: cute.Tensor
    lengths: cute.Tensor
    end_ids: cute.Tensor
    prompt_lengths: cute.Tensor
    scores: cute.Tensor
    penalty: Float32
    penalties: cute.Tensor
    finished: cute.Tensor
    pool_ids: cute.Tensor
    pool_lengths: cute.Tensor
    pool_scores: cute.Tensor
    pool_normed: cute.Tensor
    pool_sizes: cute.Tensor
    pool_done: cute.Tensor
    out_ids: cute.Tensor
    out_lengths: cute.Tensor
    out_scores: cute.Tensor
    scratch: cute.Tensor
    pdl: Int32


def fake_arguments() -> tuple[Any, ...]:
    def ints(rank: int) -> cute.Tensor:
        return fake_tensor(Int32, rank)

    def floats(rank: int) -> cute.Tensor:
        return fake_tensor(Float32, rank)

    inputs = (ints(3), ints(3), ints(2), ints(1), ints(2), floats(2), Float32(0), floats(1))
    pool = (ints(3), ints(2), floats(2), floats(2), ints(1), fake_tensor(Uint8, 1))
    outputs = (ints(3), ints(2), floats(2), fake_tensor(Uint8, 2, dense_rows=True, align=4))
    return (Arguments._make([*inputs, fake_tensor(Uint8, 2), *pool, *outputs, Int32(0)]),)


def beam_length(args: Arguments, request: Int32, beam: Int32) -> Int32:
    return clamp(args.lengths[request, beam], 0, args.ids.shape[2])


class Scratch(NamedTuple):
    """One request's part."""

    source: cute.Tensor  # by rank: a live beam, or the beam width plus a pool entry, or MISSING
    cut: cute.Tensor  # by rank: from here on the row holds end tokens
    rank: cute.Tensor  # by beam
    tail_exit: cute.Tensor  # by beam: its slot before the segment in which it starts
    exits: cute.Tensor  # (slot at a segment's last step, segment): the slot before that segment
    entries: cute.Tensor  # (beam, segment): the beam's slot at that segment's last step


def scratch_of(args: Arguments, request: Int32) -> Scratch:
    _, beams, steps = args.ids.shape
    start = args.scratch[request, None].iterator
    words, per_beam = cute.recast_ptr(start, dtype=Int32), cute.make_layout(beams)
    segments = cute.ceil_div(steps, SEGMENT)
    table = cute.make_layout((beams, segments), stride=(1, Int64(beams)))
    return Scratch(
        cute.make_tensor(words, per_beam),
        cute.make_tensor(words + beams, per_beam),
        cute.make_tensor(start + 8 * beams, per_beam),
        cute.make_tensor(start + 9 * beams, per_beam),
        cute.make_tensor(start + 10 * beams, table),
        cute.make_tensor(start + Int64(10 + segments) * beams, table),
    )
