// A matrix product with NVIDIA's matrix instructions. A warp is 8 blocks down by 4 across.

#define LEFT_WORDS (2 * LEFT_COUNT)  // of one part
#define STAGE (2 * PARTS * (LEFT_COUNT + RIGHT_COUNT))
#define EACH_PAIR UNROLLED for (uint i = 0; i < BLOCK_ROWS / 2; i++)

KERNEL {
    local float4 tile[LARGER((DEPTH > STEP ? STAGES : 1) * STAGE / 4, SLICE_SUMS)];
    START_TILE
    const uint lane = id % 32, warp = member / 32;
    const uint top = warp / (ACROSS / 4) * 8, side = warp % (ACROSS / 4) * 4;
    const uint down = top + lane / 4, across = side + lane % 4;
    const uint left_row = (top + lane % 8 + lane / 8 % 2 * DOWN) * STEP / 2 + lane / 16 * 4;

    float8 sums[BLOCK_ROWS / 2][BLOCK_QUADS];
    EACH_PAIR EACH_QUAD sums[i][j] = 0;
    _Pragma("unroll 1") for (uint k = 0; k < DEPTH; k += STEP) {
        local uint *left = (local uint *)tile + k / STEP % STAGES * STAGE;
        local uint *right = left + PARTS * LEFT_WORDS;
        if (STAGES == 1 && DEPTH > STEP) barrier(CLK_LOCAL_MEM_FENCE);
        EACH_OF(LEFT_COUNT) EACH_PART
            *(local uint2 *)(left + part * LEFT_WORDS + PLACE_AT(2 * id, 2 * n * GROUP, STEP / 2))
                = WORDS(next_left[n]);
        EACH_OF(RIGHT_COUNT) EACH_PART
            STORE_QUAD(right, RIGHT_COUNT, TILE_QUADS, id, n * GROUP, WORDS(next_right[n]))
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k + STEP < DEPTH) FETCH(k + STEP)

        right += slice * 16 * TILE_QUADS;
        UNROLLED for (uint d = 0; d < STEP; d += 16 * SLICES) {
            uint4 a[BLOCK_ROWS / 2][PARTS], b[BLOCK_QUADS][PARTS];
            EACH_QUAD EACH_PART b[j][part] = load_transposed(
                QUAD_ROW(right, RIGHT_COUNT, TILE_QUADS, side, d * TILE_QUADS + j * ACROSS));
            EACH_PAIR EACH_PART a[i][part] = load_matrices(left + part * LEFT_WORDS
                + PLACE_AT(left_row + slice * 8, i * DOWN * STEP + d / 2, STEP / 2));
            EACH_PAIR EACH_QUAD ADD_PRODUCT(a[i], b[j], sums[i][j])
        }
    }
    FINISH_TILE((i % 2 ? sums[i / 2][j].hi : sums[i / 2][j].lo))
}
