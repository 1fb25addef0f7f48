// What products through local memory share. A work-group of DOWN by ACROSS blocks goes through the
// depth STEP at a time, and fetches the next step while it multiplies this one. Where there are too
// few tiles to fill the device, SLICES sets of blocks split each step.

#define TILE_ROWS (DOWN * BLOCK_ROWS)
#define TILE_QUADS (ACROSS * BLOCK_QUADS)
#define FOURS (STEP / 4)
#define LEFT_COUNT (TILE_ROWS * FOURS)
#define RIGHT_COUNT (STEP * TILE_QUADS)
#define SLICE_SUMS (SLICES > 1 ? SLICES * TILE_ROWS * TILE_QUADS : 0)
#define IN_DEPTH(k) (DEPTH % STEP == 0 || (k) < DEPTH)

// Four steps of depth in one row.
#define LEFT_OR_EDGE(type, value, row, k) \
    (IN_DEPTH(k) ? INSIDE(row, k) ? value : (type)PADDING : (type)0)
#if LEFT_WIDTH == 4
#define LEFT4(row, k) LEFT_OR_EDGE(STORED4, FOUR(LEFT(row, k)), row, k)
#else
#define LEFT1(row, k) ((STORED)LEFT_OR_EDGE(STORED, LEFT(row, k), row, k))
#define LEFT4(row, k) FOUR((LEFT1(row, k), LEFT1(row, k + 1), LEFT1(row, k + 2), LEFT1(row, k + 3)))
#endif

// One step of depth in one quad.
#if RIGHT_WIDTH == 4
#define RIGHT4(k, quad) (IN_DEPTH(k) ? FOUR(RIGHT(k, (quad) * 4)) : (STORED4)0)
#else
#define RIGHT1(k, column) ((STORED)(IN_DEPTH(k) && (column) < COLUMNS ? RIGHT(k, column) : 0))
#define RIGHT4(k, quad) \
    FOUR((RIGHT1(k, (quad) * 4), RIGHT1(k, (quad) * 4 + 1), RIGHT1(k, (quad) * 4 + 2), \
          RIGHT1(k, (quad) * 4 + 3)))
#endif

// This work item's share of `count` elements: its n-th is element e.
#define EACH_OF(count) \
    UNROLLED for (uint n = 0, e = id; n < CEIL_DIV(count, GROUP); n++, e += GROUP) \
        if ((count) % GROUP == 0 || e < (count))

#define LEFT_ROW (id / FOURS + n * (GROUP / FOURS))
// In 64 bits, which cannot wrap, so that the addresses differ by constants.
#define RIGHT_ROW(k) (GROUP % TILE_QUADS ? k + e / TILE_QUADS \
                                         : (size_t)(k + id / TILE_QUADS) + n * (GROUP / TILE_QUADS))
#define FETCH(k) { \
    EACH_OF(LEFT_COUNT) next_left[n] = LEFT4(ROW(first_row + LEFT_ROW), k + id % FOURS * 4); \
    EACH_OF(RIGHT_COUNT) next_right[n] = RIGHT4(RIGHT_ROW(k), QUAD(first_quad + e % TILE_QUADS)); \
}

#define START_TILE \
    const uint id = get_local_id(0), group = (uint)get_global_id(0) / GROUP; \
    const uint tiles_across = CEIL_DIV(QUADS, TILE_QUADS), tiles_down = CEIL_DIV(ROWS, TILE_ROWS); \
    const uint matrix = ONE_MATRIX ? 0 : group / tiles_across / tiles_down; \
    const uint first_quad = group % tiles_across * TILE_QUADS; \
    const uint first_row = (group / tiles_across - matrix * tiles_down) * TILE_ROWS; \
    const uint slice = SLICES > 1 ? id / (DOWN * ACROSS) : 0, member = id - slice * DOWN * ACROSS; \
    STORED4 next_left[CEIL_DIV(LEFT_COUNT, GROUP)], next_right[CEIL_DIV(RIGHT_COUNT, GROUP)]; \
    FETCH(0)

#if SLICES == 1
#define FINISH_TILE(four) \
    EACH_ROW EACH_QUAD EMIT(first_row + down + i * DOWN, first_quad + across + j * ACROSS, four)
#else
#define FINISH_TILE(four) \
    barrier(CLK_LOCAL_MEM_FENCE); \
    EACH_ROW EACH_QUAD \
        tile[(slice * TILE_ROWS + down + i * DOWN) * TILE_QUADS + across + j * ACROSS] = four; \
    barrier(CLK_LOCAL_MEM_FENCE); \
    EACH_OF(TILE_ROWS * TILE_QUADS) { \
        UNIT4 total = 0; \
        UNROLLED for (uint s = 0; s < SLICES; s++) total += tile[s * TILE_ROWS * TILE_QUADS + e]; \
        EMIT(first_row + e / TILE_QUADS, first_quad + e % TILE_QUADS, total) \
    }
#endif
