// What every program starts with.

// Floats that feed a quantised result must round as NumPy's do. Sums of products call fma.
#pragma OPENCL FP_CONTRACT OFF

#define UNROLLED _Pragma("unroll")
#define CEIL_DIV(count, size) (((count) + (size) - 1) / (size))
#define LANE(v, i) ((i) == 0 ? (v).s0 : (i) == 1 ? (v).s1 : (i) == 2 ? (v).s2 : (v).s3)

// Both keep a NaN, as NumPy does.
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define TIMES_PLUS(a, b, sum) ((a) * (b) + (sum))

#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#ifdef DOT_ARM
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

// `sum` plus the products of the four signed bytes in `a` with those in `b`.
int dot_bytes(int a, int b, int sum) {
#if defined DOT_PTX
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif defined DOT_ARM
    return sum + arm_dot(as_char4(a), as_char4(b));
#elif defined DOT_KHR
    return sum + dot_4x8packed_ss_int(as_uint(a), as_uint(b));
#else
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.s0 + products.s1 + products.s2 + products.s3;
#endif
}

int4 dot_bytes4(int4 a, int4 b, int4 sums) {
    return (int4)(dot_bytes(a.s0, b.s0, sums.s0), dot_bytes(a.s1, b.s1, sums.s1),
                  dot_bytes(a.s2, b.s2, sums.s2), dot_bytes(a.s3, b.s3, sums.s3));
}

// Where there is no such instruction, a float multiplies bytes faster than an integer does.
float4 dot_bytes_in_floats(int4 a, int4 b, float4 sums) {
    const float16 x = convert_float16(as_char16(a)), y = convert_float16(as_char16(b));
    sums = fma(x.s159d, y.s159d, fma(x.s048c, y.s048c, sums));
    return fma(x.s37bf, y.s37bf, fma(x.s26ae, y.s26ae, sums));
}

// OpenCL's `/` and `sqrt` may be some last places off. On a Mali, 41 / 41 is below 1, and so is cast
// to 0. These are correctly rounded: fma gives the exact remainder of an estimate.
float quotient(float x, float y) {
    const float rough = x / y, close = rough + fma(-rough, y, x) / y, rest = fma(-close, y, x);
    const float other = as_float(as_uint(close) + (signbit(rest) == signbit(x) ? 1 : -1));
    return !isnormal(close) ? rough : fabs(fma(-other, y, x)) < fabs(rest) ? other : close;
}

float square_root(float x) {
    const float rough = sqrt(x), close = rough + fma(-rough, rough, x) / (2 * rough);
    const float below = as_float(as_uint(close) - 1), above = as_float(as_uint(close) + 1);
    if (!(x > 0x1p-80f && x < INFINITY)) return rough;  // the remainders would underflow
    return fma(-close, above, x) > 0 ? above : fma(-close, below, x) > 0 ? close : below;
}

// A faster `quotient`, given the correctly rounded `1 / divisor`.
float divide(float x, float divisor, float inverse) {
    const float rough = x * inverse;
    const float close = fma(fma(-rough, divisor, x), inverse, rough);
    return fabs(rough) < 0x1p40f ? fma(fma(-close, divisor, x), inverse, close) : rough;
}

// The first, second or third eight bits of floats' significands. An infinity or a NaN is in the last,
// which is never multiplied by a part that is zero unless the other factor is.
float4 third(float4 x, uint part) {
    const uint4 bits = as_uint4(fmin(fmax(x, -FLT_MAX), FLT_MAX));
    const float4 high = as_float4(bits & 0xffff0000), upper = as_float4(bits & 0xffffff00);
    return part == 0 ? as_float4(bits) : part == 1 ? upper - high : x - upper;
}

float4 from_halves(int2 bits) {
    return vload_half4(0, (const half *)&bits);
}

int2 to_halves(float4 four) {
    int2 bits;
    vstore_half4(four, 0, (half *)&bits);
    return bits;
}

// The rest mirrors graph/quantization.py and graph/ops/fixed_math.py.

int high_product(int a, int b) {
    return (int)(((long)a * b + (1 << 30)) >> 31);
}

int rounding_shift(int x, int shift) {
    const int mask = (int)((1u << shift) - 1);
    return (x >> shift) + ((x & mask) > (mask >> 1) + (x < 0));
}

int rescale_double(int x, int multiplier, int exponent) {
    const int widened = exponent < 32 ? (int)((uint)x << max(exponent, 0)) : 0;
    return rounding_shift(high_product(widened, multiplier), max(-exponent, 0));
}

// Results beyond 8 bits only have to stay beyond them.
int rescale_float(int x, float scale) {
    return (int)clamp(rint((float)x * scale), -1024.0f, 1024.0f);
}

// Rounds as a product in float64 does, on devices that have none. The scale is
// `mantissa * 2**(shift - 119)`, so `product` has 55 fraction bits. float64 takes what is within
// half its last place of a tie to be that tie.
int rescale_single(int x, ulong mantissa, int shift) {
    const ulong size = abs(x), product = mul_hi(size << shift, mantissa);
    const int whole = (int)(product >> 55), slack = whole ? 4 << (31 - clz(whole)) : 1;
    const int rounded = whole + ((product & ((1UL << 55) - 1)) + slack >= 1UL << 54);
    return (x < 0 ? -1 : 1) * (clz(size) < shift ? 1024 : rounded);
}

int shift_left(int x, int shift) {
    return (int)clamp((long)x * (1 << shift), (long)INT_MIN, (long)INT_MAX);
}

// `1 / x` in Q0, less the power of two, by three Newton steps from 48 / 17 - 32 / 17 * x.
int reciprocal(int x) {
    const int halved = (int)(((uint)x << clz(x)) >> 1);
    int estimate = 1515870810 + high_product(halved, -1010580540);
    for (int pass = 0; pass < 3; pass++) {
        const int error = (1 << 29) - high_product(halved, estimate);
        estimate += shift_left(high_product(estimate, error), 2);
    }
    return shift_left(estimate, 1);
}
