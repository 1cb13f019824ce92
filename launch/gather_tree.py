"""Beam finalisation's public function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.beams.config import MAX_BEAMS, GatherTreeConfig, scratch_bytes_per_beam
from cute_kernels.launch.arch import Arch
from cute_kernels.launch.cache import load_kernel
from cute_kernels.launch.checks import check_integer, check_number, check_tensor, refuse
from cute_kernels.launch.marshal import absent
from cute_kernels.launch.operator import Operator, Runner
from cute_kernels.launch.pdl import use_pdl
from cute_kernels.launch.selection import Selection, only_kernel
from cute_kernels.reference import gather_tree as reference

INT, FLOAT, BOOL = torch.int32, torch.float32, torch.bool


class BeamHypotheses(NamedTuple):
    """The pool of beams that ended earlier, with K entries for each request."""

    output_ids: Tensor  # [B, K, S]
    sequence_lengths: Tensor  # [B, K]
    cum_log_probs: Tensor  # [B, K]
    normed_scores: Tensor  # [B, K]
    num_beams: Tensor  # [B]
    is_done: Tensor  # [B]


class GatherTreeResult(NamedTuple):
    """Best beam first."""

    ids: Tensor
    lengths: Tensor
    cum_log_probs: Tensor | None


class GatherCall(NamedTuple):
    output_ids: Tensor
    parent_ids: Tensor
    sequence_lengths: Tensor
    end_ids: Tensor
    input_lengths: Tensor | None
    cum_log_probs: Tensor | None
    length_penalty: float | Tensor
    finished: Tensor | None
    enable_pdl: bool | None
    pool_output_ids: Tensor | None = None
    pool_sequence_lengths: Tensor | None = None
    pool_cum_log_probs: Tensor | None = None
    pool_normed_scores: Tensor | None = None
    pool_num_beams: Tensor | None = None
    pool_is_done: Tensor | None = None
    out_ids: Tensor | None = None
    out_lengths: Tensor | None = None
    out_scores: Tensor | None = None


_POOL_FIELDS = tuple(f"pool_{field}" for field in BeamHypotheses._fields)


def _unpack(hypotheses: Any) -> tuple[Any, ...]:
    if hypotheses is None:
        return ()
    if not isinstance(hypotheses, tuple) or len(hypotheses) != len(_POOL_FIELDS):
        refuse("hypotheses", f"a {type(hypotheses).__name__}", "a BeamHypotheses", TypeError)
    return hypotheses


def _check_pool(call: Any) -> None:
    batch, _, steps = call.output_ids.shape
    if call.cum_log_probs is None:
        refuse("cum_log_probs", None, "a [B, W] tensor, which hypotheses need")
    check_tensor("hypotheses.output_ids", call.pool_output_ids, [INT], (batch, "K", steps))
    entries = call.pool_output_ids.shape[:2]
    dtypes = (INT, INT, FLOAT, FLOAT, INT, BOOL)
    shapes = ((*entries, steps), entries, entries, entries, [batch], [batch])
    for field, dtype, shape in zip(BeamHypotheses._fields, dtypes, shapes, strict=True):
        tensor = getattr(call, f"pool_{field}")
        check_tensor(f"hypotheses.{field}", tensor, [dtype], shape, device=call.output_ids.device)


class GatherTree(Operator):
    call_type = GatherCall
    outputs = ("out_ids", "out_lengths", "out_scores")

    def make_call(self, **arguments: Any) -> GatherCall:
        pool = dict(zip(_POOL_FIELDS, _unpack(arguments.pop("hypotheses")), strict=False))
        return GatherCall(**arguments, **pool)

    def check(self, call: Any) -> GatherTreeConfig:
        ids = call.output_ids
        check_tensor("output_ids", ids, [INT], ("B", "W", "S"))
        batch, beams, steps = ids.shape
        check_integer("output_ids' beam width", beams, 1, MAX_BEAMS)
        check_integer("output_ids' length", steps, 1 if batch else 0, 2**31 - 2**13)
        check_tensor("parent_ids", call.parent_ids, [INT], ids.shape, device=ids.device)
        check_tensor("end_ids", call.end_ids, [INT], [batch], device=ids.device)
        optional = {"input_lengths": INT, "cum_log_probs": FLOAT, "finished": BOOL}
        given = {name: dtype for name, dtype in optional.items() if getattr(call, name) is not None}
        for name, dtype in ({"sequence_lengths": INT} | given).items():
            check_tensor(name, getattr(call, name), [dtype], (batch, beams), device=ids.device)
        if isinstance(call.length_penalty, Tensor):
            check_tensor("length_penalty", call.length_penalty, [FLOAT], [batch], device=ids.device)
        else:
            check_number("length_penalty", call.length_penalty, "a finite float or a [B] tensor")
        if any(getattr(call, field) is not None for field in _POOL_FIELDS):
            _check_pool(call)
        return GatherTreeConfig(slots=1 << (beams - 1).bit_length())

    def allocate(self, call: GatherCall) -> GatherCall:
        if call.out_ids is not None:
            return call
        ids = call.output_ids
        scores = None if call.cum_log_probs is None else ids.new_empty(ids.shape[:2], dtype=FLOAT)
        return call._replace(
            out_ids=ids.new_empty(ids.shape),
            out_lengths=ids.new_empty(ids.shape[:2]),
            out_scores=scores,
        )

    def select(self, problem: GatherTreeConfig, arch: Arch) -> Selection:
        return only_kernel("gather_tree", problem)

    def bind(self, call: GatherCall, problem: Any, selection: Selection, arch: Arch) -> Runner:
        kernel, device = load_kernel(selection.config, arch), call.output_ids.device
        batch, beams, steps = call.output_ids.shape
        scratch_shape = (batch, beams * scratch_bytes_per_beam(steps))

        def given(tensor: Any, dtype: torch.dtype, rank: int) -> Tensor:
            return tensor.view(dtype) if isinstance(tensor, Tensor) else absent(device, dtype, rank)

        def run(call: GatherCall) -> None:
            penalty = call.length_penalty
            operands = (
                *call[:4],
                given(call.input_lengths, INT, 2),
                given(call.cum_log_probs, FLOAT, 2),
                1.0 if isinstance(penalty, Tensor) else float(penalty),
                given(penalty, FLOAT, 1),
                given(call.finished, torch.uint8, 2),
                given(call.pool_output_ids, INT, 3),
                given(call.pool_sequence_lengths, INT, 2),
                given(call.pool_cum_log_probs, FLOAT, 2),
                given(call.pool_normed_scores, FLOAT, 2),
                given(call.pool_num_beams, INT, 1),
                given(call.pool_is_done, torch.uint8, 1),
                call.out_ids,
                call.out_lengths,
                given(call.out_scores, FLOAT, 2),
                torch.empty(scratch_shape, dtype=torch.uint8, device=device),
                use_pdl(call.enable_pdl, arch.has_pdl),
            )
            kernel(operands)

        return run

    def run_reference(self, call: Any) -> None:
        reference.run(call)


_gather_tree = GatherTree("gather_tree")


def gather_tree(
    output_ids: Tensor,
    parent_ids: Tensor,
    sequence_lengths: Tensor,
    end_ids: Tensor,
    *,
    input_lengths: Tensor | None = None,
    cum_log_probs: Tensor | None = None,
    length_penalty: float | Tensor = 1.0,
    finished: Tensor | None = None,
    hypotheses: BeamHypotheses | None = None,
    enable_pdl: bool | None = None,
) -> GatherTreeResult:
    """Turn a beam search's [B, W, S] tokens and parents into whole sequences, best first."""
    tensors = (output_ids, parent_ids, sequence_lengths, end_ids, input_lengths, cum_log_probs)
    call = GatherCall(*tensors, length_penalty, finished, enable_pdl, *_unpack(hypotheses))
    call = _gather_tree(call)
    return GatherTreeResult(call.out_ids, call.out_lengths, call.out_scores)  # type: ignore[arg-type]
