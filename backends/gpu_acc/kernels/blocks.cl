// A matrix product with no local memory and no barrier, for GPUs such as Mali, where local memory
// is main memory. Neighbouring work items read the same rows and neighbouring columns.

#define STEP 4
#define ACROSS CEIL_DIV(QUADS, BLOCK_QUADS)

KERNEL {
    const uint id = get_global_id(0), blocks_down = CEIL_DIV(ROWS, BLOCK_ROWS);
    const uint first_quad = id % ACROSS * BLOCK_QUADS;
    const uint first_row = id / ACROSS % blocks_down * BLOCK_ROWS;
    const uint matrix = id / ACROSS / blocks_down;
    if (matrix >= MATRICES) return;

    START_SUMS
    for (uint k = 0; k < DEPTH; k += STEP) {
        START_STEP(k)
        ACCUMULATE(TO_FACTORS(LEFT4(ROW(first_row + i), k)),
                   TO_FACTORS(RIGHT4(k + d, QUAD(first_quad + j))))
    }
    EACH_ROW EACH_QUAD EMIT(first_row + i, first_quad + j, SUMS)
}
