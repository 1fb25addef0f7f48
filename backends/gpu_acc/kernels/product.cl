// What both families of matrix product share. There are MATRICES products of ROWS by DEPTH and
// DEPTH by COLUMNS. The left side is read through a convolution's window: it is never stored.
// A work item sums BLOCK_ROWS rows by BLOCK_QUADS quads, and a quad is four columns.
//
// A block that crosses an edge recomputes the last row or quad, and stores the same values
// again. So nothing branches, and the loads of an epilogue are all in flight at once.

#define QUADS CEIL_DIV(COLUMNS, 4)
#define ROW(row) min((uint)(row), (uint)(ROWS - 1))
#define QUAD(quad) min((uint)(quad), (uint)(QUADS - 1))

// Four operands are read as they are stored, and become factors later: converting them at once
// would wait for the load. Four halves are two words.
#ifdef HALVES
#define STORED short
#define STORED4 int2
#define FOUR(operands) as_int2((short4)operands)
#else
#define STORED UNIT
#define STORED4 UNIT4
#define FOUR(operands) ((UNIT4)operands)
#endif
#ifndef FACTOR4
#define FACTOR4 UNIT4
#define TO_FACTORS
#endif

#define EACH_ROW UNROLLED for (uint i = 0; i < BLOCK_ROWS; i++)
#define EACH_QUAD UNROLLED for (uint j = 0; j < BLOCK_QUADS; j++)

// Products are summed in runs of RUN steps, each of which is then added to a total. That keeps a
// PARTIAL4 of another type exact or close, and a very long sum of floats from drifting.
#ifndef PARTIAL4
#define PARTIAL4 UNIT4
#define RUN (DEPTH > 32768 ? 1024 : DEPTH)
#define TO_TOTAL
#endif
#if DEPTH > RUN
#define DECLARE_TOTALS \
    UNIT4 totals[BLOCK_ROWS][BLOCK_QUADS]; \
    EACH_ROW EACH_QUAD totals[i][j] = 0;
#define START_RUN EACH_ROW EACH_QUAD { \
    totals[i][j] += TO_TOTAL(sums[i][j]); \
    sums[i][j] = 0; \
}
#define PRODUCTS (totals[i][j] + TO_TOTAL(sums[i][j]))
#else
#define DECLARE_TOTALS
#define START_RUN {}
#define PRODUCTS TO_TOTAL(sums[i][j])
#endif

// Packed bytes are multiplied as they are stored. The weights' zero point then costs a sum of
// each row.
#if RIGHT_ZERO
#define ADD_TO_ROW_SUM row_sums[i] = dot_bytes(LANE(lefts[i], d), 0x01010101, row_sums[i]);
#define SUMS (PRODUCTS - RIGHT_ZERO * row_sums[i])
#else
#define ADD_TO_ROW_SUM ;
#define SUMS PRODUCTS
#endif

#define START_SUMS \
    PARTIAL4 sums[BLOCK_ROWS][BLOCK_QUADS]; \
    int row_sums[BLOCK_ROWS]; \
    DECLARE_TOTALS \
    EACH_ROW { \
        row_sums[i] = 0; \
        EACH_QUAD sums[i][j] = 0; \
    }

// Up to four steps of depth: `left` is those of row i, and `right` is step d of quad j.
#define ACCUMULATE(steps, left, right) { \
    FACTOR4 lefts[BLOCK_ROWS]; \
    EACH_ROW lefts[i] = left; \
    UNROLLED for (uint d = 0; d < steps; d++) { \
        EACH_ROW ADD_TO_ROW_SUM \
        EACH_QUAD { \
            const FACTOR4 rights = right; \
            EACH_ROW sums[i][j] = MULTIPLY_ADD((FACTOR4)LANE(lefts[i], d), rights, sums[i][j]); \
        } \
    } \
}

#define FINISH_AT(row, column, sum) { \
    const uint channel = FIRST_CHANNEL + (column), at = ROW_START(row) + channel; \
    const VALUE value = sum; \
    FINISH \
}
#if COLUMNS % 4 == 0
#define VALUE UNIT4
#define EMIT(row, quad, four) FINISH_AT(ROW(row), QUAD(quad) * 4, four)
#else
#define VALUE UNIT
#define EMIT(row, quad, four) \
    UNROLLED for (uint lane = 0; lane < 4; lane++) \
        if (QUAD(quad) * 4 + lane < COLUMNS) \
            FINISH_AT(ROW(row), QUAD(quad) * 4 + lane, LANE(four, lane))
#endif
