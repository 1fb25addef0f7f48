// What the instructions of GpuAcc's `ptx.cl` do, by NVIDIA's manual, for devices that lack them.
// Work items exchange values through `warp_words`, so the whole work-group must call together.

#define WARP_WORDS local uint warp_words[6 * GROUP];
#define load_matrices(row) load(warp_words, row, false)
#define load_transposed(row) load(warp_words, row, true)
#define multiply_halves(a, b, sums) multiply(warp_words, a, b, sums, true)
#define multiply_bfloats(a, b, sums) multiply(warp_words, a, b, sums, false)
#define from_lane(value, bits) exchange(warp_words, value, bits)

// Gives the six words of each of the warp's lanes.
local uint *share(local uint *words, uint4 a, uint2 b) {
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore4(a, 0, words + 6 * get_local_id(0));
    vstore2(b, 0, words + 6 * get_local_id(0) + 4);
    barrier(CLK_LOCAL_MEM_FENCE);
    return words + 6 * (get_local_id(0) / 32 * 32);
}

uint4 load(local uint *words, local const uint *row, bool is_transposed) {
    local ushort *rows = (local ushort *)share(words, *(local const uint4 *)row, 0);
    const uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    ushort result[8];
    for (uint n = 0; n < 8; n++) {
        const uint other = 2 * t + n % 2;
        result[n] = rows[n / 2 * 96 + (is_transposed ? other * 12 + g : g * 12 + other)];
    }
    return as_uint4(vload8(0, result));
}

float2 unpack(uint word, bool is_half) {
    return is_half ? vload_half2(0, (half *)&word) : as_float2((uint2)(word << 16, word & ~0xffff));
}

float4 multiply(local uint *words, uint4 a, uint2 b, float4 sums, bool is_half) {
    local uint *lanes = share(words, a, b);
    const uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    for (uint pair = 0; pair < 8; pair++) {
        local uint *left = lanes + 6 * (4 * g + pair % 4) + pair / 4 * 2;
        local uint *right = lanes + 6 * (8 * t + pair % 4) + 4 + pair / 4;
        const float4 rows = (float4)(unpack(left[0], is_half), unpack(left[1], is_half));
        const float4 columns = (float4)(unpack(right[0], is_half), unpack(right[24], is_half));
        sums += rows.s0022 * columns.s0202 + rows.s1133 * columns.s1313;
    }
    return sums;
}

float exchange(local uint *words, float value, uint bits) {
    return as_float(share(words, as_uint(value), 0)[6 * (get_local_id(0) % 32 ^ bits)]);
}

uint pack_halves(float2 pair) {
    uint word;
    vstore_half2(pair, 0, (half *)&word);
    return word;
}

uint pack_bfloats(float2 pair) {
    return as_uint(pair.s0) >> 16 | as_uint(pair.s1) & ~0xffff;
}
