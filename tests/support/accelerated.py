"""The conformance cases that the accelerated backends must take."""

from shoal.testing import cases

_ON_NEITHER = """
    acos acosh arg_max_pool asin asinh atan atan2 atanh bit_cast bits complex_part cosh
    crop_around_landmarks cum_prod deferred determinant expm1 grid_sample local_response_norm
    log1p loop/stacked_steps/float32 lp_pool mel_cepstrum noise non_max_suppression non_zero one_hot
    padded_suppression place_of_max range real_fft_2d reverse_sequence roi_align shape_of sinh tan
    top_k unique widening_softmax
"""
_NOT_ON_GPUS = """
    block_dense detection_post_process dft dynamic_lstm extended_lstm gru hybrid_rnn if int16
    integer_lstm l2_norm loop lstm rnn round_to_int8 scatter_elements scatter_nd update_cache while
"""
_DECLINED = {
    "CpuAcc": f"{_ON_NEITHER} prod reduce_max/pixels/int8",
    "GpuAcc": f"{_ON_NEITHER} {_NOT_ON_GPUS}",
}


def cases_for(backend_id, *patterns):
    declined = set(_DECLINED[backend_id].split())
    return [
        c
        for c in cases(*patterns)
        if not declined & {c.name, c.name.split("/")[0], c.number_format}
    ]
