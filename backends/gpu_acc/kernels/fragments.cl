// Products of 16 by 16 matrices, with the instructions of `ptx.cl`. A number has one part, a half,
// or three PARTS: bfloat16s whose sum is exactly a float32.

#define EACH_PART UNROLLED for (uint part = 0; part < PARTS; part++)

// Sums are a float8: two words' worth of row g, then two of row g + 8.
#define MULTIPLY(function, a, b, sums) { \
    sums.s0145 = function(a, b.lo, sums.s0145); \
    sums.s2367 = function(a, b.hi, sums.s2367); \
}

// PART is of four floats, and WORDS of four operands as they are stored.
#if PARTS == 1
#define WORDS as_uint2
#define PART(four) (uint2)(pack_halves((four).lo), pack_halves((four).hi))
#define ADD_PRODUCT(a, b, sums) MULTIPLY(multiply_halves, a[0], b[0], sums)
#else
#define WORDS PART
#define PART(four) \
    (uint2)(pack_bfloats(third(four, part).lo), pack_bfloats(third(four, part).hi))
// Three of the nine products are below a float's last place. The instruction truncates its sum,
// so the others start from zero, smallest first, and an ordinary addition follows.
#define ADD_PRODUCT(a, b, sums) { \
    float8 product = 0; \
    UNROLLED for (int order = 2; order >= 0; order--) \
        EACH_PART if (part <= order) MULTIPLY(multiply_bfloats, a[part], b[order - part], product) \
    sums += product; \
}
#endif

// Where word `at` of a matrix lies in local memory, if a row has `width` words. Groups of four words
// change places within their row, so that those of eight rows are in different banks.
#define TURNS(width) ((width) % 32 == 0 ? 8 : (width) % 16 == 0 ? 4 : (width) % 8 == 0 ? 2 : 1)
#define PLACE(at, width) ((at) ^ (at) / (width) / (8 / TURNS(width)) % TURNS(width) * 4)
// The same for `at + offset`. It repeats every eight rows, so a constant offset costs little.
#define PLACE_AT(at, offset, width) \
    (PLACE((at) + (offset) % (8 * (width)), width) + (offset) / (8 * (width)) * (8 * (width)))

// A right-hand matrix of `count` quads is two planes for each part: the first word of each quad, and
// the second. Then each lane's sums are whole quads.
#define STORE_QUAD(planes, count, width, at, offset, words) { \
    const uint2 pair = words; \
    planes[2 * part * (count) + PLACE_AT(at, offset, width)] = pair.s0; \
    planes[(2 * part + 1) * (count) + PLACE_AT(at, offset, width)] = pair.s1; \
}
// What a lane points to, for the 16 rows and four quads from word `at + offset`.
#define QUAD_ROW(planes, count, width, at, offset) \
    (planes + (2 * part + lane / 16) * (count) + PLACE_AT(lane % 16 * (width) + at, offset, width))
