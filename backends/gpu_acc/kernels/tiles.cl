// A matrix product through local memory, for discrete GPUs.

#define PITCH (FOURS + 1)  // odd, so that neighbouring rows lie in different banks
#define STAGE (TILE_ROWS * PITCH + RIGHT_COUNT)

KERNEL {
    local UNIT4 tile[LARGER((DEPTH > STEP ? 2 : 1) * STAGE, SLICE_SUMS)];
    START_TILE
    // Work items zigzag over two rows. Then pairs read the same address, which halves the traffic.
    const uint down = member / (2 * ACROSS) * 2 + member % 2, across = member / 2 % ACROSS;

    START_SUMS
    _Pragma("unroll 1") for (uint k = 0; k < DEPTH; k += STEP) {
        local UNIT4 *left = tile + k / STEP % 2 * STAGE, *right = left + TILE_ROWS * PITCH;
        EACH_OF(LEFT_COUNT) left[LEFT_ROW * PITCH + id % FOURS] = TO_FACTORS(next_left[n]);
        EACH_OF(RIGHT_COUNT) right[e] = TO_FACTORS(next_right[n]);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k + STEP < DEPTH) FETCH(k + STEP)
        if (k % RUN < STEP) START_RUN
        left += down * PITCH + slice;
        right += slice * 4 * TILE_QUADS + across;
        UNROLLED for (uint four = 0; four < FOURS; four += SLICES)
            ACCUMULATE(4, left[i * DOWN * PITCH + four],
                       right[(four * 4 + d) * TILE_QUADS + j * ACROSS])
    }
    FINISH_TILE(SUMS)
}
