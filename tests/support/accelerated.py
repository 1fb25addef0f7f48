"""The conformance cases that the accelerated backends must take."""

from shoal.testing import cases

_ON_NEITHER = """
    acos acosh arg_max_pool asin asinh atan atan2 atanh bit_cast bits complex_part cosh
    crop_around_landmarks cum_prod deferred determinant dft dynamic_lstm expm1 extended_lstm
    grid_sample gru hybrid_rnn if integer_lstm local_response_norm log1p loop lp_pool lstm
    mel_cepstrum noise non_max_suppression non_zero one_hot padded_suppression place_of_max range
    real_fft_2d reverse_sequence rnn roi_align scatter_elements scatter_nd shape_of sinh tan top_k
    unique while widening_softmax
"""
_DECLINED = {
    "CpuAcc": f"{_ON_NEITHER} attention prod reduce_max/pixels/int8",
    "GpuAcc": f"{_ON_NEITHER} attention detection_post_process l2_norm round_to_int8",
}


def cases_for(backend_id, *patterns):
    declined = set(_DECLINED[backend_id].split())
    return [c for c in cases(*patterns) if not declined & {c.name, c.name.split("/")[0]}]
