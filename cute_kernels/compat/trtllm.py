"""TensorRT-LLM's routing and beam-search operators."""

from torch import Tensor

import cute_kernels as ck
from cute_kernels.compat._views import shaped

__all__ = ["gather_tree", "noaux_tc_op"]


def noaux_tc_op(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor]:
    options = (n_group, topk_group, topk, routed_scaling_factor)
    return ck.noaux_tc(scores, bias, *options, out_dtype=scores.dtype)


def gather_tree(
    sequence_lengths: Tensor,
    output_ids: Tensor,
    parent_ids: Tensor,
    end_ids: Tensor,
    tiled_input_lengths: Tensor,
    cum_log_probs: Tensor | None,
    beam_hyps_output_ids_tgt: Tensor | None,
    beam_hyps_sequence_lengths_tgt: Tensor | None,
    beam_hyps_cum_log_probs: Tensor | None,
    beam_hyps_normed_scores: Tensor | None,
    beam_hyps_log_probs: Tensor | None,
    beam_hyps_min_normed_scores: Tensor | None,
    beam_hyps_num_beams: Tensor | None,
    beam_hyps_is_done: Tensor | None,
    finished: Tensor | None,
    length_penalty: Tensor,
    batch_size: int,
    beam_width: int,
    max_seq_len: int,
    use_beam_hyps: bool,
) -> Tensor:
    """For more than one beam, `sequence_lengths` and `cum_log_probs` are overwritten, sorted."""
    beams, entries = (batch_size, beam_width), (batch_size, 2 * beam_width)
    lengths = shaped("sequence_lengths", sequence_lengths, *beams)
    scores = shaped("cum_log_probs", cum_log_probs, *beams)
    if end_ids.numel() != batch_size:
        end_ids = shaped("end_ids", end_ids, *beams)[:, 0]
    penalty = length_penalty.reshape(-1)[0]
    pool = None
    if use_beam_hyps and beam_width > 1:
        pool = ck.BeamHypotheses(
            shaped("beam_hyps_output_ids_tgt", beam_hyps_output_ids_tgt, *entries, max_seq_len),
            shaped("beam_hyps_sequence_lengths_tgt", beam_hyps_sequence_lengths_tgt, *entries),
            shaped("beam_hyps_cum_log_probs", beam_hyps_cum_log_probs, *entries),
            shaped("beam_hyps_normed_scores", beam_hyps_normed_scores, *entries),
            shaped("beam_hyps_num_beams", beam_hyps_num_beams, batch_size),
            shaped("beam_hyps_is_done", beam_hyps_is_done, batch_size),
        )
    result = ck.gather_tree(
        shaped("output_ids", output_ids, *beams, max_seq_len),
        shaped("parent_ids", parent_ids, *beams, max_seq_len),
        lengths,
        shaped("end_ids", end_ids, batch_size),
        input_lengths=shaped("tiled_input_lengths", tiled_input_lengths, *beams),
        cum_log_probs=scores,
        length_penalty=float(penalty) if penalty.is_cpu else penalty.float().expand(batch_size),
        finished=None if finished is None else shaped("finished", finished, *beams) != 0,
        hypotheses=pool,
    )
    if beam_width > 1:
        lengths.copy_(result.lengths)
        if scores is not None:
            scores.copy_(result.cum_log_probs)
    return result.ids
