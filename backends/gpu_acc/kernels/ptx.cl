// NVIDIA's matrix instructions, which the 32 work items of a warp run together. Lane `4 * g + t`
// holds parts of rows `g` and `g + 8` of a 16 by 16 matrix. A word is two 16-bit numbers.

// Four 8 by 8 matrices, of whose 32 rows each lane points to one. It gets word t of each row g.
uint4 load_matrices(local const uint *row) {
    uint a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)(size_t)row) : "memory");
    return (uint4)(a, b, c, d);
}

uint4 load_transposed(local const uint *row) {
    uint a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)(size_t)row) : "memory");
    return (uint4)(a, b, c, d);
}

// `sums` plus the product of a 16 by 16 and a 16 by 8 matrix.
#define DEFINE_PRODUCT(name, type) \
    float4 name(uint4 a, uint2 b, float4 sums) { \
        float x, y, z, w; \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
                     : "=f"(x), "=f"(y), "=f"(z), "=f"(w) \
                     : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1), \
                       "f"(sums.s0), "f"(sums.s1), "f"(sums.s2), "f"(sums.s3)); \
        return (float4)(x, y, z, w); \
    }
DEFINE_PRODUCT(multiply_halves, "f16")
DEFINE_PRODUCT(multiply_bfloats, "bf16")

// The value of the lane whose number differs in these bits.
float from_lane(float value, uint bits) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(bits));
    return value;
}

uint pack_halves(float2 pair) {
    uint word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.s1), "f"(pair.s0));
    return word;
}

// Rounds towards zero.
uint pack_bfloats(float2 pair) {
    uint word;
    asm("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(word) : "r"(as_uint(pair.s0)), "r"(as_uint(pair.s1)));
    return word;
}
