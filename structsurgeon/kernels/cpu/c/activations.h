/* Quantizing activations to 8 bits, a group at a time. Included once for each instruction set.
 *
 * A huge channel would take all the precision of its group. So where a group's largest entry stands out among those of
 * the token's groups, what rounding left over is rounded too, and multiplied as one more group: it is `refined`.
 * A few groups are no measure of each other, and are all refined: ResNet-50 has its huge channels in a layer of one.
 * Both routines below take the same steps for a token, and so give it the same codes. */

enum { STANDS_OUT = 20 }; /* in eighths of an octave above the geometric mean */
enum { FEW_GROUPS = 3 };
#define FINER (1 / 254.0f)

/* Sizes are compared as integers, among which NaN is the largest, so that it reaches the scale and then the result. */
INLINE int32_t size_of(float x) { return bits_of(x) & INT32_MAX; }
INLINE int is_zero(int32_t size) { return size < 27 << 23; } /* Below 2^-100 a fine scale would have no inverse. */
INLINE float step_for(int32_t size) { return from_bits(choose(is_zero(size), 0, size)) * (1 / 127.0f); }
INLINE float inverse_of(float step) { return from_bits(choose(bits_of(step) == 0, 0, bits_of(1 / step))); }
INLINE int8_t code_for(float x, float inverse) { return bits_of(x * inverse + 0x1.8p23f); }

/* The largest size that does not stand out, among `groups` that lie `stride` apart. */
INLINE int32_t usual_size(const int32_t *sizes, int64_t groups, const int stride) {
    if (groups <= FEW_GROUPS) return 0;
    int64_t logarithms = 0, count = 0;
    for (int64_t g = 0; g < groups; g++) {
        int counts = !is_zero(sizes[g * stride]);
        logarithms += counts * (sizes[g * stride] >> 20), count += counts;
    }
    return count ? MIN((logarithms / count + STANDS_OUT) << 20, INT32_MAX) : INT32_MAX;
}

/* Returns the sum of the group as quantized. */
INLINE float round_group(int8_t *restrict codes, const float *restrict x, float step) {
    float inverse = inverse_of(step);
    int32_t sum = 0;
    for (int j = 0; j < GROUP; j++) sum += codes[j] = code_for(x[j], inverse);
    return sum * step;
}

ROUTINE void round_token(Token *token, int64_t groups, int32_t *sizes) {
    for (int64_t g = 0; g < groups; g++) {
        int32_t size = 0;
        _Pragma("GCC unroll 1") for (int j = 0; j < GROUP; j++) size = MAX(size, size_of(token->x[g * GROUP + j]));
        sizes[g] = size;
    }
    int32_t usual = usual_size(sizes, groups, 1);
    token->refined_count = 0;
    for (int64_t g = 0; g < groups; g++) {
        const float *x = token->x + g * GROUP;
        float step = token->steps[g] = step_for(sizes[g]), rest[GROUP];
        token->sums[g] = round_group(token->codes + g * GROUP, x, step);
        if (sizes[g] <= usual) continue;
        for (int j = 0; j < GROUP; j++) rest[j] = x[j] - token->codes[g * GROUP + j] * step;
        token->sums[g] += round_group(token->fine_codes + g * GROUP, rest, step * FINER);
        token->refined[token->refined_count++] = g;
    }
    for (int64_t g = groups; g < ROUND_UP(groups, STRIP); g++) token->steps[g] = token->sums[g] = 0;
}

/* Quantizes the [GROUP][STRIP] `x` with the block's scales, and gives what is left over in `rest` if there is one. */
INLINE void round_block(Block *block, const float *x, float *rest) {
    float inverses[STRIP];
    for (int t = 0; t < STRIP; t++) inverses[t] = inverse_of(block->steps[t]);
    for (int t = 0; t < STRIP; t += WIDTH) {
        vec step = *(vec *)(block->steps + t), inverse = *(vec *)(inverses + t);
        words sum = {0};
        for (int j = 0; j < GROUP; j += 4) {
            unsigned_words four = {0};
            UNROLLED for (int k = 0; k < 4; k++) {
                vec column = *(const vec *)(x + (j + k) * STRIP + t);
                unsigned_words top = (unsigned_words)(column * inverse + 0x1.8p23f) << 24;
                four |= top >> (24 - 8 * k), sum += (words)top >> 24;
                if (rest) *(vec *)(rest + (j + k) * STRIP + t) = column - as_floats((words)top >> 24) * step;
            }
            *(words *)(block->codes[j / 4] + t) = (words)four;
        }
        *(vec *)(block->sums + t) = as_floats(sum);
    }
}

/* A group is refined for the strip if it is for one token. The others then have a fine scale of zero. */
ROUTINE void round_strip(const Strip *strip, int64_t groups, int32_t *restrict sizes) {
    for (int64_t g = 0; g < groups; g++) {
        int32_t size[STRIP] = {0};
        for (int j = 0; j < GROUP; j++)
            _Pragma("GCC unroll 1") for (int t = 0; t < STRIP; t++)
                size[t] = MAX(size[t], size_of(strip->x[(g * GROUP + j) * STRIP + t]));
        memcpy(sizes + g * STRIP, size, sizeof(size));
    }
    int32_t usual[STRIP];
    for (int t = 0; t < STRIP; t++) usual[t] = usual_size(sizes + t, groups, STRIP);
    for (int64_t g = 0; g < groups; g++) {
        Block *coarse = strip->coarse + g, *fine = strip->fine + g;
        const int32_t *size = sizes + g * STRIP;
        int refined = 0;
        for (int t = 0; t < STRIP; t++) coarse->steps[t] = step_for(size[t]), refined |= size[t] > usual[t];
        if (!(strip->refined[g] = refined)) {
            round_block(coarse, strip->x + g * GROUP * STRIP, NULL);
            continue;
        }
        float rest[GROUP * STRIP];
        round_block(coarse, strip->x + g * GROUP * STRIP, rest);
        for (int t = 0; t < STRIP; t++) fine->steps[t] = size[t] > usual[t] ? coarse->steps[t] * FINER : 0;
        round_block(fine, rest, NULL);
    }
}
