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

/* One stage for WIDTH pairs of channels from pair `i`. `paired` is where the sums and differences begin. */
INLINE void mix_lanes(
    float *plain, float *paired, const uint32_t *hashes, int64_t half, int64_t i, int stage, const int transposed
) {
    vec *first = (vec *)(plain + i), *second = (vec *)(plain + half + i), *both = (vec *)(paired + 2 * i);
    vec a = transposed ? SHUFFLE(both[0], both[1], EVENS) : flip_lanes(*first, hashes + i, stage);
    vec b = transposed ? SHUFFLE(both[0], both[1], ODDS) : flip_lanes(*second, hashes + half + i, stage);
    a *= ROOT_HALF;
    KEEP(a);
    vec sum = a + b * ROOT_HALF, difference = a - b * ROOT_HALF;
    if (transposed) {
        *first = flip_lanes(sum, hashes + i, stage);
        *second = flip_lanes(difference, hashes + half + i, stage);
    } else both[0] = SHUFFLE(sum, difference, FIRST_HALVES), both[1] = SHUFFLE(sum, difference, SECOND_HALVES);
}

/* From `plain` to `paired`, or back if `transposed`. The last vector overlaps the one before it. */
INLINE void mix_stage(float *plain, float *paired, const uint32_t *hashes, int64_t n, int stage, const int transposed) {
    int64_t half = n / 2;
    if (n & 1 && transposed) plain[n - 1] = flip(*paired++, hashes[n - 1], stage);
    else if (n & 1) *paired++ = flip(plain[n - 1], hashes[n - 1], stage);
    if (half >= WIDTH) {
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < half - WIDTH; i += WIDTH)
            mix_lanes(plain, paired, hashes, half, i, stage, transposed);
        mix_lanes(plain, paired, hashes, half, half - WIDTH, stage, transposed);
        return;
    }
    for (int64_t i = 0, j = half; i < half; i++, j++, paired += 2) {
        float a = transposed ? paired[0] : flip(plain[i], hashes[i], stage);
        float b = transposed ? paired[1] : flip(plain[j], hashes[j], stage);
        float sum = (a + b) * ROOT_HALF, difference = (a - b) * ROOT_HALF;
        if (transposed) plain[i] = flip(sum, hashes[i], stage), plain[j] = flip(difference, hashes[j], stage);
        else paired[0] = sum, paired[1] = difference;
    }
}

/* Two stages in one pass, for an `n` that 4 * WIDTH divides. The sums and differences stay in registers between them. */
INLINE void mix_two_stages(const float *from, float *to, const uint32_t *hashes, int64_t n, int stage) {
    for (int64_t i = 0, half = n / 2, quarter = n / 4; i < quarter; i += WIDTH) {
        vec middle[2][2];
        UNROLLED for (int k = 0; k < 2; k++) {
            int64_t at = i + k * quarter;
            vec a = flip_lanes(*(const vec *)(from + at), hashes + at, stage);
            vec b = flip_lanes(*(const vec *)(from + half + at), hashes + half + at, stage);
            middle[k][0] = SHUFFLE(a + b, a - b, FIRST_HALVES), middle[k][1] = SHUFFLE(a + b, a - b, SECOND_HALVES);
        }
        UNROLLED for (int k = 0; k < 2; k++) {
            int64_t at = 2 * i + k * WIDTH;
            vec a = flip_lanes(middle[0][k], hashes + at, stage + 1) * 0.5f;
            vec b = flip_lanes(middle[1][k], hashes + half + at, stage + 1), *both = (vec *)(to + 2 * at);
            KEEP(a);
            vec sum = a + b * 0.5f, difference = a - b * 0.5f;
            both[0] = SHUFFLE(sum, difference, FIRST_HALVES), both[1] = SHUFFLE(sum, difference, SECOND_HALVES);
        }
    }
}

/* Overwrites both `x` and `spare`, and returns the one that holds the result. */
ROUTINE float *butterfly(float *x, float *spare, const uint32_t *hashes, int64_t n, int transposed) {
    int stages = n > 1 ? 64 - __builtin_clzll(n - 1) : 0;
    for (int stage = 0; stage < stages; stage++) {
        if (transposed) mix_stage(spare, x, hashes, n, stages - 1 - stage, 1);
        else if (n % (4 * WIDTH) || stage + 1 == stages) mix_stage(x, spare, hashes, n, stage, 0);
        else mix_two_stages(x, spare, hashes, n, stage++);
        float *mixed = spare;
        spare = x, x = mixed;
    }
    return x;
}
