// A matrix product with no local memory and no barrier, for GPUs such as Mali, where local memory
// is main memory. Neighbouring work items read the same rows and neighbouring columns.
//
// Mesa moves nothing out of a loop, and a Mali divides slowly. So the inner loop only advances
// indices. It goes through SPAN steps of depth that are neighbours in memory: one tap of a window.

#define STEP LEFT_WIDTH
#define ACROSS CEIL_DIV(QUADS, BLOCK_QUADS)

#define RIGHT_LANE(n) RIGHT_AT(right[j] + d * RIGHT_PITCH + n)
#if RIGHT_WIDTH == 4
#define NEXT_RIGHT FOUR(RIGHT_LANE(0))
#else
#define RIGHT1(n) ((STORED)(QUAD(first_quad + j) * 4 + n < COLUMNS ? RIGHT_LANE(n) : 0))
#define NEXT_RIGHT FOUR((RIGHT1(0), RIGHT1(1), RIGHT1(2), RIGHT1(3)))
#endif

KERNEL {
    const uint id = get_global_id(0), blocks_down = CEIL_DIV(ROWS, BLOCK_ROWS);
    const uint first_quad = id % ACROSS * BLOCK_QUADS;
    const uint first_row = (ONE_MATRIX ? id / ACROSS : id / ACROSS % blocks_down) * BLOCK_ROWS;
    const uint matrix = ONE_MATRIX ? 0 : id / ACROSS / blocks_down;
    if (ONE_MATRIX ? first_row >= ROWS : matrix >= MATRICES) return;

    uint left[BLOCK_ROWS], right[BLOCK_QUADS];
    bool inside[BLOCK_ROWS];
    EACH_QUAD right[j] = RIGHT_INDEX(0, QUAD(first_quad + j) * 4);
    START_SUMS
    for (uint tap = 0; tap < DEPTH / SPAN; tap++) {
        EACH_ROW {
            inside[i] = INSIDE(ROW(first_row + i), tap * SPAN);
            // In the padding it loads anything and drops it, which is cheaper than a branch.
            left[i] = inside[i] ? LEFT_INDEX(ROW(first_row + i), tap * SPAN) : 0;
        }
        for (uint first = 0; first < SPAN; first += RUN) {
            if (tap % LARGER(RUN / SPAN, 1) == 0) START_RUN
            // Mesa unrolls a short loop of known length, whatever it is told, and then spills.
            const uint end = items ? SMALLER(first + RUN, SPAN) : 0;
            for (uint k = first; k < end; k += STEP) {
                STORED4 loaded[BLOCK_ROWS];
                EACH_ROW loaded[i] = FOUR(LEFT_AT(left[i] + k));
                ACCUMULATE(STEP, TO_FACTORS(inside[i] ? loaded[i] : (STORED4)PADDING),
                           TO_FACTORS(NEXT_RIGHT))
                EACH_QUAD right[j] += STEP * RIGHT_PITCH;
            }
        }
    }
    EACH_ROW EACH_QUAD EMIT(first_row + i, first_quad + j, SUMS)
}
