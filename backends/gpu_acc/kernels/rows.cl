// What reductions and normalisations share. A row is the COUNT elements that give one result,
// and ROW_THREADS work items reduce each. Neighbouring work items read neighbouring elements:
// those of one row if it is CONTIGUOUS, and otherwise those of different rows.
// An element is a vector of WIDTH neighbours on the last axis.

#define GROUP_ROWS (GROUP / ROW_THREADS)
#define SPACING (CONTIGUOUS ? 1 : GROUP_ROWS)

// Idle work items must reach the barriers too, so they repeat the last row.
#define START_ROW \
    const uint id = get_local_id(0), lane = id / SPACING % ROW_THREADS; \
    const uint assigned = (uint)get_global_id(0) / GROUP * GROUP_ROWS \
        + (CONTIGUOUS ? id / ROW_THREADS : id % GROUP_ROWS); \
    const uint row = min(assigned, items * ROWS - 1); \
    const bool is_idle = assigned != row;

// This work item's elements among so many. A constant number of turns lets a compiler unroll it.
#define EACH_OF(first, count) \
    for (uint n = 0, k = first + lane; n < CEIL_DIV(count, ROW_THREADS); n++, k += ROW_THREADS) \
        if (COUNT % (CEIL_DIV(count, ROW_THREADS) * ROW_THREADS) == 0 || k < COUNT)

// Combines a variable over a row's work items, and gives each of them the result.
#if ROW_THREADS == 1
#define ALL_REDUCE(type, variable, COMBINE)
#else
#define ALL_REDUCE(type, variable, COMBINE) \
    local type variable##_parts[GROUP]; \
    variable##_parts[id] = variable; \
    barrier(CLK_LOCAL_MEM_FENCE); \
    variable = variable##_parts[id - lane * SPACING]; \
    for (uint other = 1; other < ROW_THREADS; other++) \
        variable = COMBINE(variable, variable##_parts[id + (other - lane) * SPACING]);
#endif

// Declares a variable that holds a term of each element, combined over the row. Each work item
// combines RUN terms at a time, as a long float sum in one variable would drift.
#define FOLD(type, variable, COMBINE, start, term) \
    type variable = start; \
    for (uint first = 0; first < COUNT; first += RUN * ROW_THREADS) { \
        type run = start; \
        EACH_OF(first, SMALLER(RUN * ROW_THREADS, COUNT)) { \
            const type next = term; \
            run = COMBINE(run, next); \
        } \
        variable = COMBINE(variable, run); \
    } \
    ALL_REDUCE(type, variable, COMBINE)

#define FINISH_AT(position, type, result) { \
    const uint at = position, channel = at % CHANNELS; \
    const type value = result; \
    FINISH \
}
#define FINISH_ROW(type, result) if (!is_idle && lane == 0) FINISH_AT(row * WIDTH, type, result)
#define FINISH_EACH(type, result) if (!is_idle) EACH_OF(0, COUNT) FINISH_AT(POSITION, type, result)
