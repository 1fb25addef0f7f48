// What reductions and normalisations share. A row is the COUNT elements that meet in one result,
// and a TEAM of work items goes along each. Neighbouring work items read neighbouring elements:
// those of one row if it is CONTIGUOUS, and otherwise those of different rows.

#define TEAMS (GROUP / TEAM)
#define SPACING (CONTIGUOUS ? 1 : TEAMS)

// Spare teams must reach the barriers too, so they do the last row again.
#define START_ROW \
    const uint id = get_local_id(0), member = id / SPACING % TEAM; \
    const uint team = (uint)get_group_id(0) * TEAMS + (CONTIGUOUS ? id / TEAM : id % TEAMS); \
    const uint row = min(team, items * ROWS - 1); \
    const bool is_spare = team != row;

#define EACH_ELEMENT for (uint k = member; k < COUNT; k += TEAM)

// Combines a variable over the team, and leaves the result with every member.
#if TEAM == 1
#define TOGETHER(type, variable, COMBINE)
#else
#define TOGETHER(type, variable, COMBINE) \
    local type variable##_parts[GROUP]; \
    variable##_parts[id] = variable; \
    barrier(CLK_LOCAL_MEM_FENCE); \
    variable = variable##_parts[id - member * SPACING]; \
    for (uint other = 1; other < TEAM; other++) \
        variable = COMBINE(variable, variable##_parts[id + (other - member) * SPACING]);
#endif

// Declares a variable that holds a term of each element, combined over the row. Each member
// combines RUN terms at a time, as a long float sum in one variable would drift.
#define FOLD(type, variable, COMBINE, start, term) \
    type variable = start; \
    for (uint first = 0; first < COUNT; first += RUN * TEAM) { \
        type run = start; \
        for (uint k = first + member; k < min(first + RUN * TEAM, (uint)COUNT); k += TEAM) { \
            const type next = term; \
            run = COMBINE(run, next); \
        } \
        variable = COMBINE(variable, run); \
    } \
    TOGETHER(type, variable, COMBINE)

#define FINISH_AT(position, type, result) { \
    const uint at = position, channel = at % CHANNELS; \
    const type value = result; \
    FINISH \
}
#define FINISH_ROW(type, result) if (!is_spare && member == 0) FINISH_AT(row, type, result)
#define FINISH_EACH(type, result) if (!is_spare) EACH_ELEMENT FINISH_AT(POSITION, type, result)
