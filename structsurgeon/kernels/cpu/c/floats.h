/* Numbers of the three types, into float32 and back. Included once for each instruction set. */

INLINE float from_bits(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
INLINE float from_bfloat16(uint16_t half) { return from_bits((uint32_t)half << 16); }

/* `chosen ? a : b` without a branch: gcc will not vectorise one around arithmetic that could trap. */
INLINE uint32_t choose(int chosen, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)chosen); }

INLINE float from_float16(uint16_t half) {
    int32_t size = half & 0x7fff;
    uint32_t normal = ((uint32_t)size << 13) + ((size >= 0x7c00 ? 224 : 112) << 23);
    return from_bits(choose(size < 0x400, bits_of(size * 0x1p-24f), normal) | (uint32_t)(half & 0x8000) << 16);
}

/* Both round to the nearest, and a tie to the even, as torch does. */
INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return choose((bits & INT32_MAX) > 0x7f800000, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE uint16_t to_float16(float value) {
    uint32_t size = bits_of(value) & INT32_MAX;
    uint32_t normal = MIN((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
    uint32_t small = bits_of(from_bits(size) + 0.5f) - bits_of(0.5f); /* The last digit of 0.5 is worth 2^-24. */
    return choose(size > 0x7f800000, 0x7e00, choose(size < 113 << 23, small, normal)) | (bits_of(value) >> 16 & 0x8000);
}

INLINE float float_at(const Floats *floats, int64_t index) {
    if (floats->type == FLOAT32) return floats->at[index];
    uint16_t half = ((const uint16_t *)floats->at)[index];
    return floats->type == BFLOAT16 ? from_bfloat16(half) : from_float16(half);
}

/* to[0..count) = from[first..) */
ROUTINE void read_floats(float *to, const void *from, int64_t first, int64_t count, int64_t type) {
    const uint16_t *halves = (const uint16_t *)from + first;
    if (type == FLOAT32) memcpy(to, (const float *)from + first, count * sizeof(float));
    else if (type == BFLOAT16) for (int64_t i = 0; i < count; i++) to[i] = from_bfloat16(halves[i]);
    else for (int64_t i = 0; i < count; i++) to[i] = from_float16(halves[i]);
}

/* to[first..) = from[0..count) */
ROUTINE void write_floats(void *to, const float *from, int64_t first, int64_t count, int64_t type) {
    uint16_t *halves = (uint16_t *)to + first;
    if (type == FLOAT32) memcpy((float *)to + first, from, count * sizeof(float));
    else if (type == BFLOAT16) for (int64_t i = 0; i < count; i++) halves[i] = to_bfloat16(from[i]);
    else for (int64_t i = 0; i < count; i++) halves[i] = to_float16(from[i]);
}
