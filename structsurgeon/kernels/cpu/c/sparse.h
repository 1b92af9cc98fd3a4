/* The matmul with the packed sparse core. Included once for each instruction set. */

enum { MOST_VECTORS = 8 }; /* enough sums at once to hide a multiply-add's latency */

/* Counts the kept values of rows [first, last); -1 marks a row with a bit set past its last column. */
ROUTINE void count_rows(const Call *call, int64_t *counts, int64_t first, int64_t last) {
    int64_t row_bytes = (call->inputs + 7) / 8, spare = call->inputs % 8;
    for (int64_t i = first; i < last; i++) {
        const uint8_t *row = call->sparse.mask + i * row_bytes;
        int64_t count = 0, at = 0;
#pragma GCC unroll 4
        for (; at + 8 <= row_bytes; at += 8) count += __builtin_popcountll(mask_word(row, at, at + 8));
        count += __builtin_popcountll(mask_word(row, at, row_bytes));
        counts[i] = spare && row[row_bytes - 1] >> spare ? -1 : count;
    }
}

/* The values of rows [first, last) in float32, followed by a vector of zeros. */
INLINE const float *copied(const Tile *tile, int64_t first, int64_t last, float *own) {
    int64_t start = tile->starts[first], count = tile->starts[last] - start;
    read_floats(own, tile->call->sparse.values, start, count, tile->call->sparse.bfloat16 ? BFLOAT16 : FLOAT32);
    memset(own + count, 0, WIDTH * sizeof(float));
    return own;
}

/* Across the tokens, in panels of 64 columns so that the inputs stay in the first-level cache. */
INLINE void across(const Tile *tile, int64_t first, int64_t last, const float *values, const int lanes) {
    const int vectors = MIN(lanes / WIDTH, MOST_VECTORS), turns = vectors < MOST_VECTORS ? 2 : 1;
    int64_t row_bytes = (tile->call->inputs + 7) / 8;
    const uint8_t *mask = tile->call->sparse.mask;
    const float *cursors[ROW_BLOCK];
    for (int64_t i = first; i < last; i++) {
        cursors[i - first] = values + tile->starts[i] - tile->starts[first];
        for (int line = 0; line < 4; line++) __builtin_prefetch(cursors[i - first] + 16 * line, 0, 2);
    }
    for (int64_t at = 0; at < row_bytes; at += 8) {
        const float *panel = tile->in + at * 8 * lanes;
        for (int64_t i = first; i < last; i++) {
            uint64_t word = mask_word(mask + i * row_bytes, at, row_bytes);
            const float *value = cursors[i - first];
            vec *out = (vec *)(tile->out + i * lanes), sums[2][MOST_VECTORS];
            __builtin_prefetch(value + 64, 0, 2);
            __builtin_prefetch(value + 80, 0, 2);
            __builtin_prefetch(value + 96, 0, 2);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[0][v] = at ? out[v] : (vec){0};
                sums[1][v] = (vec){0};
            }
            while (word)
                UNROLLED for (int turn = 0; turn < turns; turn++) {
                    if (turn && !word) break;
                    const vec *column = (const vec *)(panel + (uint64_t)__builtin_ctzll(word) * lanes);
                    __asm__("" : "+r"(column)); /* Else it is folded into indexed loads, which Intel splits in two. */
                    float weight = *value++;
                    UNROLLED for (int v = 0; v < vectors; v++) sums[turn][v] += weight * column[v];
                    word &= word - 1;
                }
            if (turns == 2) UNROLLED for (int v = 0; v < vectors; v++) sums[0][v] += sums[1][v];
            UNROLLED for (int v = 0; v < vectors; v++) out[v] = sums[0][v];
            cursors[i - first] = value;
        }
    }
}

INLINE uint64_t count_bits(unsigned bits) {
    return WIDTH == 4 ? 0x4332322132212110 >> 4 * bits & 15 : __builtin_popcount(bits); /* It may have no popcount. */
}

/* Along `rows` rows that lie `gap` apart: each vector of weights is spread out once, and serves every token. */
INLINE void along_rows(
    const Tile *tile, int64_t row, int64_t gap, const char *values, int64_t skipped, const int rows, const int tokens,
    const int bfloat16
) {
    const Call *call = tile->call;
    const int size = bfloat16 ? 2 : 4;
    int64_t n = ROUND_UP(call->inputs, STRIP), m = ROUND_UP(call->outputs, STRIP), row_bytes = (call->inputs + 7) / 8;
    const uint8_t *mask = call->sparse.mask + row * row_bytes;
    const char *cursors[4];
    vec sums[4][FEW_TOKENS];
    UNROLLED for (int r = 0; r < rows; r++) {
        cursors[r] = values + (tile->starts[row + r * gap] - skipped) * size;
        UNROLLED for (int t = 0; t < tokens; t++) sums[r][t] = (vec){0};
    }
#define ADD_STRIP(at, bytes)                                                                     \
    UNROLLED for (int r = 0; r < rows; r++) {                                                    \
        const uint8_t *from = mask + r * gap * row_bytes + (at);                                 \
        unsigned bits = from[0] | ((bytes) == 2 ? from[1] << 8 : 0);                             \
        __builtin_prefetch(cursors[r] + 1024);                                                   \
        UNROLLED for (int v = 0; v < STRIP; v += WIDTH) {                                        \
            unsigned own = bits >> v & ((1 << WIDTH) - 1);                                       \
            vec weights = spread(own, cursors[r], bfloat16);                                     \
            cursors[r] += size * count_bits(own);                                                \
            UNROLLED for (int t = 0; t < tokens; t++)                                            \
                sums[r][t] += weights * *(const vec *)(tile->in + t * n + 8 * (at) + v);         \
        }                                                                                        \
    }
    for (int64_t at = 0; at + 2 <= row_bytes; at += 2) ADD_STRIP(at, 2)
    if (row_bytes % 2) ADD_STRIP(row_bytes - 1, 1)
#undef ADD_STRIP
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int t = 0; t < tokens; t++) tile->out[t * m + row + r * gap] = total(sums[r][t]);
}

INLINE void along(
    const Tile *tile, int64_t first, int64_t last, const void *values, int64_t skipped, const int tokens,
    const int bfloat16
) {
    const int rows = MIN(4, REGISTERS / 2 / tokens);
    int64_t gap = (last - first) / rows; /* Each of the rows then reads one long run of memory. */
    for (int64_t i = first; i < first + gap; i++) along_rows(tile, i, gap, values, skipped, rows, tokens, bfloat16);
    for (int64_t i = first + gap * rows; i < last; i++) along_rows(tile, i, 0, values, skipped, 1, tokens, bfloat16);
}

#define FEW(tokens)                                                                               \
    case tokens:                                                                                  \
        if (bfloat16) along(tile, first, last, values, skipped, tokens, 1);                       \
        else along(tile, first, last, values, skipped, tokens, 0);                                \
        break;
#define MANY(lanes)                                                                               \
    case lanes:                                                                                   \
        if (lanes <= MOST_VECTORS * WIDTH) across(tile, first, last, values, lanes);              \
        break;

ROUTINE void tile_product(const Tile *tile, int64_t first, int64_t last, float *own) {
    const Call *call = tile->call;
    const void *values = call->sparse.values;
    int64_t skipped = 0, bfloat16 = call->sparse.bfloat16;
    /* `spread` loads a whole vector, kept or not, so it must not come near the end of the values. */
    if (tile->lanes <= FEW_TOKENS ? tile->starts[last] + WIDTH > call->sparse.kept : bfloat16) {
        values = copied(tile, first, last, own);
        skipped = tile->starts[first], bfloat16 = 0;
    } else if (tile->lanes > FEW_TOKENS) values = (const float *)values + tile->starts[first];
    switch (tile->lanes) { FEW(1) FEW(2) FEW(4) FEW(8) MANY(16) MANY(32) MANY(64) MANY(128) }
}

ROUTINE void enter_tile(const Tile *tile, int part, float *own) {
    const Call *call = tile->call;
    int64_t n = call->inputs, lanes = tile->lanes;
    if (lanes <= FEW_TOKENS) {
        float *x = memset(tile->in + part * ROUND_UP(n, STRIP), 0, ROUND_UP(n, STRIP) * sizeof(float));
        if (tile->first_token + part >= call->tokens) return;
        read_floats(x, call->x, (tile->first_token + part) * n, n, call->type);
        mix_token(&call->in_mixer, x, n);
        return;
    }
    read_strip(call, own, call->x, MIN(tile->first_token + part * STRIP, call->tokens));
    mix_strip(&call->in_mixer, own, n);
    for (int64_t j = 0; j < n; j++) copy(tile->in + j * lanes + part * STRIP, own + j * STRIP, STRIP);
}

ROUTINE void leave_tile(const Tile *tile, int part, float *own) {
    const Call *call = tile->call;
    int64_t m = call->outputs, lanes = tile->lanes;
    int64_t token = tile->first_token + (lanes <= FEW_TOKENS ? part : part * STRIP);
    if (token >= call->tokens) return;
    float *out = call->core ? tile->out : tile->in;
    if (lanes <= FEW_TOKENS) {
        leave_token(call, out + part * ROUND_UP(m, STRIP), token);
        return;
    }
    for (int64_t i = 0; i < m; i++) copy(own + i * STRIP, out + i * lanes + part * STRIP, STRIP);
    leave_strip(call, own, token);
}

/* Columns [from, to) of a row, whose next value is `*next`, followed by zeros to the end of a vector. */
INLINE void unpack_sparse(const Call *call, int64_t row, int64_t from, int64_t to, int64_t *next, float *weights) {
    const Sparse *core = &call->sparse;
    const uint8_t *mask = core->mask + row * DIVIDE_UP(call->inputs, 8);
    int64_t left = MIN(core->kept - *next, to - from), taken = 0;
    float values[PANEL / 4 + WIDTH];
    const float *source = (const float *)core->values + *next;
    if (core->bfloat16 || *next + left + WIDTH > core->kept) {
        read_floats(values, core->values, *next, left, core->bfloat16 ? BFLOAT16 : FLOAT32);
        source = values;
    }
    for (int64_t j = from; j < to; j += WIDTH) {
        unsigned bits = mask[j / 8] >> j % 8 | (WIDTH > 8 && j + 8 < to ? mask[j / 8 + 1] << 8 : 0);
        bits &= (1 << WIDTH) - 1;
        *(vec *)(weights + j - from) = spread(bits, (const char *)(source + taken), 0);
        taken += count_bits(bits);
    }
    *next += taken;
}
