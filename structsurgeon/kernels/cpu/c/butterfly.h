/* The butterfly: an orthogonal mixer of any number of channels. Included once for each instruction set.
 *
 * Stage s of ceil(log2 n) negates the channels whose hash has bit 31 - s set. It then maps channels i and i + n / 2 to
 * their sum and difference over sqrt 2, side by side. If n is odd, the last channel sits out and moves to the front. */

#define ROOT_HALF 0.70710678f

/* `hashes` has room for whole vectors. */
ROUTINE void hash_channels(uint32_t *hashes, int64_t n) {
    unsigned_words next;
    for (int lane = 0; lane < WIDTH; lane++) next[lane] = (lane + 1) * 0x9E3779B1u;
    for (int64_t i = 0; i < n; i += WIDTH, next += WIDTH * 0x9E3779B1u) {
        unsigned_words h = (next ^ next >> 16) * 0x85EBCA6Bu;
        h = (h ^ h >> 13) * 0xC2B2AE35u;
        *(words *)(hashes + i) = (words)(h ^ h >> 16);
    }
}

INLINE float flip(float x, uint32_t hash, int stage) { return from_bits(bits_of(x) ^ (hash << stage & 1u << 31)); }

INLINE vec flip_lanes(vec x, const uint32_t *hashes, int stage) {
    return (vec)((unsigned_words)x ^ ((unsigned_words)*(const words *)hashes << stage & 1u << 31));
}

/* The last vector overlaps the one before it. */
INLINE void forward_stage(float *to, const float *from, const uint32_t *hashes, int64_t n, int stage) {
    int64_t half = n / 2;
    if (n & 1) *to++ = flip(from[n - 1], hashes[n - 1], stage);
    for (int64_t i = 0; half < WIDTH && i < half; i++) {
        float a = flip(from[i], hashes[i], stage), b = flip(from[i + half], hashes[i + half], stage);
        to[2 * i] = (a + b) * ROOT_HALF, to[2 * i + 1] = (a - b) * ROOT_HALF;
    }
    for (int64_t next = 0; half >= WIDTH && next < half; next += WIDTH) {
        int64_t i = MIN(next, half - WIDTH);
        vec a = flip_lanes(*(const vec *)(from + i), hashes + i, stage) * ROOT_HALF;
        vec b = flip_lanes(*(const vec *)(from + i + half), hashes + i + half, stage);
        vec sum = a + b * ROOT_HALF, difference = a - b * ROOT_HALF;
        ((vec *)(to + 2 * i))[0] = SHUFFLE(sum, difference, FIRST_HALVES);
        ((vec *)(to + 2 * i))[1] = SHUFFLE(sum, difference, SECOND_HALVES);
    }
}

INLINE void transposed_stage(float *to, const float *from, const uint32_t *hashes, int64_t n, int stage) {
    int64_t half = n / 2;
    if (n & 1) to[n - 1] = flip(*from++, hashes[n - 1], stage);
    for (int64_t i = 0; half < WIDTH && i < half; i++) {
        to[i] = flip((from[2 * i] + from[2 * i + 1]) * ROOT_HALF, hashes[i], stage);
        to[i + half] = flip((from[2 * i] - from[2 * i + 1]) * ROOT_HALF, hashes[i + half], stage);
    }
    for (int64_t next = 0; half >= WIDTH && next < half; next += WIDTH) {
        int64_t i = MIN(next, half - WIDTH);
        vec first = ((const vec *)(from + 2 * i))[0], second = ((const vec *)(from + 2 * i))[1];
        vec a = SHUFFLE(first, second, EVENS) * ROOT_HALF, b = SHUFFLE(first, second, ODDS);
        *(vec *)(to + i) = flip_lanes(a + b * ROOT_HALF, hashes + i, stage);
        *(vec *)(to + i + half) = flip_lanes(a - b * ROOT_HALF, hashes + i + half, stage);
    }
}

/* Overwrites both `x` and `spare`, and returns the one that holds the result. */
ROUTINE float *butterfly(float *x, float *spare, const uint32_t *hashes, int64_t n, int transposed) {
    int stages = n > 1 ? 64 - __builtin_clzll(n - 1) : 0;
    for (int stage = 0; stage < stages; stage++) {
        if (transposed) transposed_stage(spare, x, hashes, n, stages - 1 - stage);
        else forward_stage(spare, x, hashes, n, stage);
        float *mixed = spare;
        spare = x, x = mixed;
    }
    return x;
}
