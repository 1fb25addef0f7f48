// Attention whose scores are never stored. Each warp has 16 queries of one head. It goes through
// the keys STEP at a time, and scales its sums down whenever a row's largest score grows.

#define PADDED_QUADS(size) (CEIL_DIV(size, 16) * 4)
#define KEY_QUADS PADDED_QUADS(DEPTH)
#define VALUE_QUADS PADDED_QUADS(COLUMNS)
#define EACH_FRAGMENT(index, size) UNROLLED for (uint index = 0; index < CEIL_DIV(size, 16); index++)
#define QUERY_TILES CEIL_DIV(QUERIES, GROUP / 2)

#define STAGE(planes, quads, size, READ) \
    UNROLLED for (uint n = 0, e = id; n < CEIL_DIV(STEP * quads, GROUP); n++, e += GROUP) \
        if (STEP * quads % GROUP == 0 || e < STEP * quads) { \
            const uint key = first + e / quads, column = e % quads * 4; \
            const STORED4 four = key < KEYS && column < size ? READ(key, column) : 0; \
            EACH_PART STORE_QUAD(planes, STEP * quads, quads, id, n * GROUP, WORDS(four)) \
        }

// A left-hand matrix, from what a lane has of its two rows.
#define FRAGMENT(first, second) ((uint4)(first, second).s0213)

// Combines what a lane has of each of its two rows, and then what the row's four lanes have.
#define OVER_LANE(eight, COMBINE) \
    COMBINE(COMBINE((eight).s04, (eight).s15), COMBINE((eight).s26, (eight).s37))
#define OVER_ROW(pair, COMBINE) UNROLLED for (uint bit = 1; bit < 4; bit *= 2) \
    pair = COMBINE(pair, (float2)(from_lane(pair.s0, bit), from_lane(pair.s1, bit)));

#define SCORE(score, query, offset) { \
    const uint row = query, key = min(first_key + offset, KEYS - 1u); \
    const float adjusted = ADJUSTED(score); \
    score = first_key + offset < KEYS ? adjusted : -INFINITY; \
}
#define SCORE_ROW(four, query) \
    SCORE(four.s0, query, 0) SCORE(four.s1, query, 1) SCORE(four.s2, query, 8) SCORE(four.s3, query, 9)

#define FINISH_ROW(query, four, total) if (query < QUERIES && channel < COLUMNS) { \
    const uint at = (matrix * QUERIES + query) * COLUMNS + channel; \
    const float4 value = IS_ZERO(total) ? 0 : four / total; \
    FINISH \
}

KERNEL {
    local uint4 tile[PARTS * STEP * (KEY_QUADS + VALUE_QUADS) / 2];
    local uint *keys = (local uint *)tile, *values = keys + 2 * PARTS * STEP * KEY_QUADS;
    const uint id = get_local_id(0), lane = id % 32, group = (uint)get_global_id(0) / GROUP;
    const uint matrix = group / QUERY_TILES;
    const uint query = group % QUERY_TILES * (GROUP / 2) + id / 32 * 16 + lane / 4;
    const uint2 rows = min((uint2)(query, query + 8), (uint2)(QUERIES - 1));

    uint4 queries[KEY_QUADS / 4][PARTS];
    EACH_FRAGMENT(d, DEPTH) {
        const uint column = d * 16 + lane % 4 * 4;
        const STORED4 upper = column < DEPTH ? QUERY(rows.s0, column) : 0;
        const STORED4 lower = column < DEPTH ? QUERY(rows.s1, column) : 0;
        EACH_PART queries[d][part] = FRAGMENT(WORDS(upper), WORDS(lower));
    }

    float8 sums[VALUE_QUADS / 4];
    EACH_FRAGMENT(j, COLUMNS) sums[j] = 0;
    float2 largest = -FLT_MAX, totals = 0;
    _Pragma("unroll 1") for (uint first = 0; first < KEYS; first += STEP) {
        barrier(CLK_LOCAL_MEM_FENCE);
        STAGE(keys, KEY_QUADS, DEPTH, KEY)
        STAGE(values, VALUE_QUADS, COLUMNS, VALUE)
        barrier(CLK_LOCAL_MEM_FENCE);

        uint4 a[PARTS], b[PARTS];
        float8 scores[STEP / 16];
        float2 top = largest;
        EACH_FRAGMENT(i, STEP) {
            scores[i] = 0;
            EACH_FRAGMENT(d, DEPTH) {
                EACH_PART b[part] = load_matrices(
                    QUAD_ROW(keys, STEP * KEY_QUADS, KEY_QUADS, 0, i * 16 * KEY_QUADS + d * 4)).s0213;
                ADD_PRODUCT(queries[d], b, scores[i])
            }
            const uint first_key = first + i * 16 + lane % 4 * 2;
            SCORE_ROW(scores[i].lo, rows.s0)
            SCORE_ROW(scores[i].hi, rows.s1)
            top = fmax(top, OVER_LANE(scores[i], fmax));
        }
        OVER_ROW(top, fmax)
        const float2 shrink = native_exp(largest - top);
        largest = top;
        totals *= shrink;
        EACH_FRAGMENT(j, COLUMNS) sums[j] *= shrink.s00001111;

        EACH_FRAGMENT(i, STEP) {
            const float8 weights = native_exp(scores[i] - largest.s00001111);
            totals += OVER_LANE(weights, PLUS);
            EACH_PART a[part] = FRAGMENT(PART(weights.lo), PART(weights.hi));
            EACH_FRAGMENT(j, COLUMNS) {
                EACH_PART b[part] = load_transposed(
                    QUAD_ROW(values, STEP * VALUE_QUADS, VALUE_QUADS, 0, i * 16 * VALUE_QUADS + j * 4));
                ADD_PRODUCT(a, b, sums[j])
            }
        }
    }

    OVER_ROW(totals, PLUS)
    EACH_FRAGMENT(j, COLUMNS) {
        const uint channel = j * 16 + lane % 4 * 4;
        FINISH_ROW(query, sums[j].lo, totals.s0)
        FINISH_ROW(query + 8, sums[j].hi, totals.s1)
    }
}
