/* Reading the trellis core's weights. Included once for each instruction set.
 *
 * The rows, stably sorted by falling rate, are cut into tiles of 16. A tile of rate q is one bit stream that runs down
 * each column in turn, q bytes to a column, and is stored as q planes: plane b holds byte b of every column. Row i ends
 * at bit (i + 1) * q / 2 of its column. Its level is the sum of three table entries, chosen by three nibbles of the 12
 * bits before that end. So with one column to each byte of a vector, every lane takes the same shifts and shuffles. */

enum { COLUMNS = sizeof(octets) }; /* that are decoded at once */

/* Runs `statement` with `q` a constant equal to `rate`. */
#define RATE_CASE(q, value, statement) case value: { const int q = value; statement; } break;
#define WITH_RATE(q, rate, statement)                                                        \
    switch (rate) {                                                                          \
        RATE_CASE(q, 2, statement) RATE_CASE(q, 3, statement) RATE_CASE(q, 4, statement)     \
        RATE_CASE(q, 5, statement) RATE_CASE(q, 6, statement) RATE_CASE(q, 7, statement)     \
        RATE_CASE(q, 8, statement) RATE_CASE(q, 9, statement) RATE_CASE(q, 10, statement)    \
        RATE_CASE(q, 12, statement) RATE_CASE(q, 16, statement)                              \
    }

INLINE int is_rate(int q) { return (q >= 2 && q <= 10) || q == 12 || q == 16; }
INLINE int level_bits(int q) { return q > 10 ? 8 : 7; }

/* How many of at most RANK_BLOCK rates are `q`. */
INLINE int32_t count_rate(const uint8_t *rates, int64_t count, uint8_t q) {
    octets found = {0};
    int64_t i = 0;
    for (; i + COLUMNS <= count; i += COLUMNS) found -= (octets)(*(const octets *)(rates + i) == q);
    int32_t sum = 0;
    for (int lane = 0; lane < COLUMNS; lane++) sum += found[lane];
    for (; i < count; i++) sum += rates[i] == q;
    return sum;
}

INLINE int32_t rows_at_rate(const Call *call, const Layout *layout, int q) {
    return layout->ranks[DIVIDE_UP(call->outputs, RANK_BLOCK)][q];
}

/* False if a rate is unknown, a tile would hold two rates, or the codes are not of that length. */
ROUTINE int find_tiles(const Call *call, Layout *layout) {
    int64_t rows = 0, bytes = 0, tiles = 0, blocks = DIVIDE_UP(call->outputs, RANK_BLOCK);
    memset(layout->ranks[0], 0, sizeof(layout->ranks[0]));
    for (int64_t block = 0; block < blocks; block++) {
        const uint8_t *rates = call->trellis.rates + block * RANK_BLOCK;
        int64_t count = MIN(RANK_BLOCK, call->outputs - block * RANK_BLOCK);
        for (int q = 0; q < RATES; q++)
            layout->ranks[block + 1][q] = is_rate(q) ? layout->ranks[block][q] + count_rate(rates, count, q) : 0;
    }
    for (int q = RATES - 1; q >= 0; q--) {
        int64_t count = rows_at_rate(call, layout, q);
        if (count && rows % TILE) return 0;
        layout->first_tiles[q] = tiles, layout->first_bytes[q] = bytes;
        rows += count, tiles += DIVIDE_UP(count, TILE), bytes += DIVIDE_UP(count, TILE) * q * layout->coded;
    }
    layout->tiles = tiles;
    return rows == call->outputs && bytes == call->trellis.code_bytes;
}

typedef int32_t eight_rows __attribute__((vector_size(32), aligned(4), may_alias));

/* For each byte, the places of its set bits. */
static _Alignas(32) int32_t SET_BITS[256][8];

__attribute__((constructor)) static void fill_set_bits(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, count = 0; bit < 8; bit++)
            if (byte >> bit & 1) SET_BITS[byte][count++] = bit;
}

/* Appends the rows of rate `q` to `order`, eight at a time. It may write eight more. */
INLINE void append_rows(int32_t *order, const uint8_t *rates, int32_t rows, int q) {
    int32_t i = 0;
    for (; i + COLUMNS <= rows; i += COLUMNS) {
        uint64_t equal = top_bits((octets)(*(const octets *)(rates + i) == (uint8_t)q));
        if (!equal) continue;
        UNROLLED for (int k = 0; k < COLUMNS; k += 8) {
            *(eight_rows *)order = *(const eight_rows *)SET_BITS[equal >> k & 255] + (i + k);
            order += __builtin_popcount(equal >> k & 255);
        }
    }
    for (; i < rows; i++)
        if (rates[i] == q) *order++ = i;
}

/* After `find_tiles`. The places that pad the last tile repeat a row. */
ROUTINE void find_order(const Call *call, Layout *layout) {
    const uint8_t *rates = call->trellis.rates;
    int32_t rows = call->outputs, *order = layout->order;
    uint8_t rises = 0;
    for (int64_t i = 1; i < rows; i++) rises |= rates[i] > rates[i - 1];
    layout->in_order = !rises;
    for (int32_t i = 0; !rises && i < rows; i++) order[i] = i;
    for (int q = RATES - 1; rises && q >= 0; q--)
        if (rows_at_rate(call, layout, q)) append_rows(order + layout->first_tiles[q] * TILE, rates, rows, q);
    for (int64_t i = rows; i < layout->tiles * TILE; i++) order[i] = 0;
}

/* A tile's planes, which may be read from one byte before them to one vector after. */
typedef struct {
    const uint8_t *planes, *tables;
    int64_t coded;
    int rate;
} Stream;

/* A tile at an end of the codes is copied to `spare`, of `tile_copy_bytes`, if a vector would overhang. */
ROUTINE Stream find_stream(const Call *call, const Layout *layout, int64_t tile, uint8_t *spare) {
    int q = RATES - 1;
    while (layout->first_tiles[q - 1] <= tile) q--;
    int64_t size = q * layout->coded, start = layout->first_bytes[q] + (tile - layout->first_tiles[q]) * size;
    int64_t overhang = ROUND_UP(layout->coded, COLUMNS) - layout->coded;
    const uint8_t *planes = call->trellis.codes + start;
    if ((q == 2 && !start) || start + size + overhang > call->trellis.code_bytes) {
        memset(spare, 0, PADDING), memset(spare + PADDING + size, 0, PADDING);
        planes = memcpy(spare + PADDING, planes, size);
    }
    return (Stream){planes, call->trellis.tables + q * 3 * 16, layout->coded, q};
}

/* A place in a stream: COLUMNS columns. Planes -1 and -2 are the last two of the columns one to the left. */
typedef struct {
    const uint8_t *at;
    int64_t stride;
    const octets *begun; /* zero in the lane that has no column to its left */
    octets tables[3];
} Cursor;

#define ONES_8 255, 255, 255, 255, 255, 255, 255, 255
static const uint8_t BEGUN[1 + PADDING] = {0, ONES_8, ONES_8, ONES_8, ONES_8, ONES_8, ONES_8, ONES_8, ONES_8};

INLINE Cursor first_columns(const Stream *stream) {
    Cursor cursor = {stream->planes, stream->coded, (const octets *)BEGUN};
    UNROLLED for (int k = 0; k < 3; k++) {
        const uint8_t *table = stream->tables + 16 * k;
        cursor.tables[k] = COLUMNS > 16 ? (octets)repeated(table, 16) : *(const octets *)table;
    }
    return cursor;
}

INLINE void advance(Cursor *cursor) { cursor->at += COLUMNS, cursor->begun = (const octets *)(BEGUN + 1); }

INLINE unsigned_halves plane(const Cursor *cursor, int b, int q) {
    if (b >= 0) return (unsigned_halves)*(const octets *)(cursor->at + b * cursor->stride);
    return (unsigned_halves)(*(const octets *)(cursor->at + (b + q) * cursor->stride - 1) & *cursor->begun);
}

/* The four bits before bit `end` of each column. x86 cannot shift bytes, so pairs of them are shifted and masked. */
INLINE octets nibbles_before(const Cursor *cursor, int end, int q) {
    int b = (end + 15) / 8 - 2, shift = 8 * (b + 1) - end;
    if (shift <= 4) return (octets)(plane(cursor, b, q) >> shift) & 15;
    if (q == 4 || q == 6 || q == 12) { /* At the other rates, several nibbles share `across`. */
        uint8_t newest = 255 >> shift, oldest = 15 - newest;
        return ((octets)(plane(cursor, b - 1, q) << (8 - shift)) & oldest) |
               ((octets)(plane(cursor, b, q) >> shift) & newest);
    }
    unsigned_halves across = (plane(cursor, b - 1, q) & 0x0f0f) << 4 | (plane(cursor, b, q) >> 4 & 0x0f0f);
    return (octets)(across >> (shift - 4)) & 15;
}

/* Row `i` of the tile. With constant `i` and `q`, the compiler extracts once each nibble that rows share. */
INLINE octets levels_of(const Cursor *cursor, int i, int q) {
    if (q == 16) return (octets)plane(cursor, i, q);
    int end = (i + 1) * q / 2, second = q >= 7 ? 4 : q == 4 ? 2 : 3, third = q >= 7 ? 8 : 6;
    return look_up(cursor->tables[2], nibbles_before(cursor, end - third, q)) +
           look_up(cursor->tables[1], nibbles_before(cursor, end - second, q)) +
           look_up(cursor->tables[0], nibbles_before(cursor, end, q));
}

/* to[j] = scale * (level - centre) for row `i` of a tile, and on to the end of a vector. */
ROUTINE void decode_levels(float *to, const Stream *stream, int i, float scale) {
    Cursor cursor = first_columns(stream);
    float offset = -centre_of(level_bits(stream->rate)) * scale;
    for (int64_t j = 0, q = stream->rate; j < cursor.stride; j += COLUMNS, advance(&cursor)) {
        octets levels = levels_of(&cursor, i, q);
        UNROLLED for (int k = 0; k < COLUMNS; k += WIDTH)
            *(vec *)(to + j + k) = as_floats(widened((const uint8_t *)&levels + k)) * scale + offset;
    }
}

INLINE uint16_t tail_at(const Trellis *core, int64_t row, int64_t k) {
    uint16_t half;
    memcpy(&half, core->tail + 2 * (row * core->tail_columns + k), 2);
    return half;
}

/* Writes a row to row `to` of y: as it multiplies the butterfly's output if `mixed`, and else as it multiplies x. */
ROUTINE void decode_trellis_row(
    const Call *call, const Layout *layout, int64_t row, int64_t to, int mixed, float *own
) {
    const Trellis *core = &call->trellis;
    int64_t n = call->inputs, room = ROUND_UP(n, PADDING), q = core->rates[row], block = row / RANK_BLOCK;
    int64_t rank = layout->ranks[block][q] + count_rate(core->rates + block * RANK_BLOCK, row % RANK_BLOCK, q);
    Stream stream = find_stream(call, layout, layout->first_tiles[q] + rank / TILE, (uint8_t *)(own + 2 * room));
    float scale = from_bits(STEP_BITS(core->scales[row])), *weights = own;
    decode_levels(weights, &stream, rank % TILE, scale);
    for (int64_t k = 0; k < core->tail_columns; k++)
        weights[layout->coded + k] = scale * from_float16(tail_at(core, row, k));
    if (!mixed) {
        weights = butterfly(weights, own + room, layout->hashes, n, 1);
        for (int64_t j = 0; j < n; j++) weights[j] *= core->column_scales.at[j];
        for (int64_t k = call->in_mixer.depth - 1; k >= 0; k--) { /* The transpose of a PRODUCT. */
            const uint16_t *order = call->in_mixer.order + k * n;
            const float *c = call->in_mixer.coefficients.at + k * (n - 1);
            for (int64_t i = n - 1; i > 0; i--) weights[order[i]] += c[i - 1] * weights[order[i - 1]];
        }
    }
    write_floats(call->y, weights, to * n, n, call->type);
}
