/* The trellis core's matmul: for a few tokens, for many, and in float. Included once for each instruction set. */

/* The levels as `add_products` takes them, and the value among them that stands for zero. */
INLINE words level_operand(const Cursor *cursor, int i, const int q) {
    return (words)levels_of(cursor, i, q) ^ (SIGNED_BYTES && level_bits(q) == 8 ? (int32_t)0x80808080 : 0);
}

INLINE words add_dots(words sum, words levels, words x, const int bits) {
#if NARROW_SUMS
    return sum + settled(add_products((partials){0}, levels, x, bits));
#else
    return add_products(sum, levels, x, bits);
#endif
}

/* Lane i of the result is the sum of the lanes of `sums[i]`, for WIDTH of them. */
INLINE vec totals(const words *sums) {
    unsigned_words folded[WIDTH];
    UNROLLED for (int v = 0; v < WIDTH; v++) folded[v] = (unsigned_words)sums[v];
    UNROLLED for (int left = WIDTH / 2; left; left /= 2)
        UNROLLED for (int v = 0; v < left; v++)
            folded[v] = SHUFFLE(folded[2 * v], folded[2 * v + 1], EVENS) + SHUFFLE(folded[2 * v], folded[2 * v + 1], ODDS);
    return as_floats((words)folded[0]);
}

/* Multiplies a tile by `count` operands as it is decoded. The lanes of sums[operand][row] add up to the product.
 * The planes are read side by side, which the processor does not foresee, so the bytes from `ahead` are asked for. */
INLINE void multiply_stream(
    words (*restrict result)[TILE], const Stream *stream, const int8_t *x, int64_t padded, uintptr_t ahead,
    const int count, const int q
) {
    Cursor cursor = first_columns(stream);
    words sums[2][TILE] = {{{0}}};
    for (const int8_t *end = x + cursor.stride; x < end; x += COLUMNS, ahead += q * COLUMNS, advance(&cursor)) {
        UNROLLED for (int line = 0; line < q * COLUMNS; line += 64) __builtin_prefetch((void *)(ahead + line), 0, 2);
        UNROLLED for (int i = 0; i < TILE; i++) {
            words levels = level_operand(&cursor, i, q);
            UNROLLED for (int t = 0; t < count; t++) {
                sums[t][i] = add_dots(sums[t][i], levels, *(const words *)(x + t * padded), level_bits(q));
                KEEP(sums[t][i]);
            }
        }
    }
    UNROLLED for (int t = 0; t < count; t++)
        UNROLLED for (int i = 0; i < TILE; i++) result[t][i] = sums[t][i];
}

ROUTINE void multiply_one(words (*sums)[TILE], const Stream *stream, const int8_t *x, uintptr_t ahead) {
    WITH_RATE(q, stream->rate, multiply_stream(sums, stream, x, 0, ahead, 1, q))
}

ROUTINE void multiply_two(words (*sums)[TILE], const Stream *stream, const int8_t *x, int64_t padded, uintptr_t ahead) {
    WITH_RATE(q, stream->rate, multiply_stream(sums, stream, x, padded, ahead, 2, q))
}

/* A few tokens: the time goes into reading and decoding the codes. */
ROUTINE void stream_tiles(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, uint8_t *spare
) {
    int64_t each = operands_of(call), operands = batch->count * each;
    for (int64_t tile = first; tile < last; tile++) {
        Stream stream = find_stream(call, layout, tile, spare);
        int64_t lead = MAX(stream.rate * stream.coded, READ_AHEAD);
        if (tile == first) prefetch(stream.planes, READ_AHEAD);
        TileRows rows;
        gather_rows(&rows, call, layout, tile);
        words sums[FEW_OPERANDS][TILE];
        for (int64_t t = 0; t < operands; t += 2) {
            const int8_t *x = (const int8_t *)batch->columns + t * layout->padded;
            if (t + 1 < operands) multiply_two(sums + t, &stream, x, layout->padded, (uintptr_t)stream.planes + lead);
            else multiply_one(sums + t, &stream, x, (uintptr_t)stream.planes + lead);
        }
        for (int64_t t = 0; t < batch->count; t++) {
            vec products[TILE_VECTORS];
            for (int v = 0; v < TILE_VECTORS; v++) {
                products[v] = totals(sums[t * each] + v * WIDTH);
                if (each == 2) products[v] += totals(sums[t * each + 1] + v * WIDTH) * FINER;
            }
            write_tile(call, batch, t, &rows, products, operand_centre(level_bits(stream.rate)));
        }
    }
}

/* A tile of a panel. Each word of `levels` holds four consecutive columns of one row. */
typedef struct {
    TileRows rows;
    int bits;
    int32_t (*levels)[TILE];
    int32_t *limits; /* for each run, the most energy of a band with which no 16-bit sum can overflow */
} Unpacked;

_Static_assert(sizeof(Unpacked) <= 1024, "An unpacked tile must fit its space.");

INLINE void unpack_stream(int32_t (*to)[TILE], const Stream *stream, const int q) {
    Cursor cursor = first_columns(stream);
    for (int64_t j = 0; j < cursor.stride; j += COLUMNS, advance(&cursor)) {
        words levels[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) levels[i] = level_operand(&cursor, i, q);
        transpose((float *)to[j / 4], TILE, (const float *)levels, WIDTH, TILE, WIDTH);
    }
}

/* By Cauchy and Schwarz, the square of a sum of products is at most the product of the two energies. */
INLINE int32_t energy_limit(const int32_t (*levels)[TILE]) {
    uint16_t most = 0;
#if NARROW_SUMS
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        partials less_one = (partials){0} - 1; /* so that the most, 65536, fits */
        UNROLLED for (int k = 0; k < RUN_WORDS; k++) {
            words centred = (words)(((const octets *)levels[k])[v] - 64);
            less_one = add_products(less_one, centred, centred, 8);
        }
        for (int lane = 0; lane < 2 * WIDTH; lane++) most = MAX(most, (uint16_t)less_one[lane]);
    }
#endif
    return INT16_MAX * INT16_MAX / (most + 1);
}

ROUTINE void unpack_tile(Unpacked *to, const Call *call, const Layout *layout, int64_t tile, uint8_t *spare) {
    Stream stream = find_stream(call, layout, tile, spare);
    int64_t decoded = ROUND_UP(layout->coded, COLUMNS);
    gather_rows(&to->rows, call, layout, tile);
    to->bits = level_bits(stream.rate);
    to->levels = (void *)((char *)to + 1024), to->limits = to->levels[layout->padded / 4];
    WITH_RATE(q, stream.rate, unpack_stream(to->levels, &stream, q))
    memset(to->levels[decoded / 4], 0, (layout->padded - decoded) * TILE);
    for (int64_t r = 0; NARROW_SUMS && to->bits == 7 && r < DIVIDE_UP(layout->coded, RUN); r++)
        to->limits[r] = energy_limit(to->levels + r * RUN_WORDS);
}

#define EACH_SUM UNROLLED for (int t = 0; t < BAND; t++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

/* Adds a run's products to the 32-bit sums, which stay in registers. */
INLINE void add_run(words (*sums)[TILE_VECTORS], const int32_t (*levels)[TILE], const Run *run, const int bits) {
    _Pragma("GCC unroll 2") for (int k = 0; k < RUN_WORDS; k++) {
        words rows[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            rows[v] = ((const words *)levels[k])[v];
            KEEP(rows[v]);
        }
        EACH_SUM {
            sums[t][v] = add_dots(sums[t][v], rows[v], (words){0} + run->codes[t][k], bits);
            KEEP(sums[t][v]);
        }
    }
}

INLINE void add_runs(words (*result)[TILE_VECTORS], const int32_t (*levels)[TILE], const Run *runs, int64_t count, const int bits) {
    words sums[BAND][TILE_VECTORS];
    EACH_SUM sums[t][v] = result[t][v];
    for (int64_t r = 0; r < count; r++) add_run(sums, levels + r * RUN_WORDS, runs + r, bits);
    EACH_SUM result[t][v] = sums[t][v];
}

ROUTINE void add_wide(words (*sums)[TILE_VECTORS], const int32_t (*levels)[TILE], const Run *runs, int64_t count, int bits) {
    if (NARROW_SUMS && bits == 7) add_runs(sums, levels, runs, count, 7);
    else add_runs(sums, levels, runs, count, 8);
}

#if NARROW_SUMS
/* Widening each product would cost half as much again. So where the energies allow it, a run is summed in 16 bits. The
 * sum wraps on the way, but it starts from the offset, and so ends at that of (level - 64) * code, which fits. */
ROUTINE void add_narrow(words (*sums)[TILE_VECTORS], const Unpacked *tile, const Run *run, int64_t count) {
    const int32_t (*levels)[TILE] = tile->levels, *limits = tile->limits;
    for (const Run *end = run + count; run < end; run++, levels += RUN_WORDS) {
        if (__builtin_expect(run->energy > *limits++, 0)) {
            add_wide(sums, levels, run, 1, 7);
            EACH_SUM sums[t][v] += run->whole_offsets[t];
            continue;
        }
        partials partial[BAND][TILE_VECTORS];
        EACH_SUM partial[t][v] = (partials)((words){0} + run->offsets[t]);
        UNROLLED for (int k = 0; k < RUN_WORDS; k++) {
            words rows[TILE_VECTORS];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                rows[v] = ((const words *)levels[k])[v];
                KEEP(rows[v]);
            }
            EACH_SUM {
                partial[t][v] = add_products(partial[t][v], rows[v], (words){0} + run->codes[t][k], 7);
                KEEP(partial[t][v]);
            }
        }
        EACH_SUM sums[t][v] += settled(partial[t][v]);
    }
}
#endif

/* Sets `sums` to a tile's products with a band, and returns the value that then stands for a level of zero. */
INLINE float multiply_band(words (*sums)[TILE_VECTORS], const Unpacked *tile, const Run *runs, int64_t count) {
    EACH_SUM sums[t][v] = (words){0};
#if NARROW_SUMS
    if (tile->bits == 7) return add_narrow(sums, tile, runs, count), centre_of(7) - 64;
#endif
    return add_wide(sums, tile->levels, runs, count, tile->bits), operand_centre(tile->bits);
}

/* Many tokens: the tiles are unpacked to a panel, which then serves every band. */
ROUTINE void panel_tiles(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, uint8_t *spare
) {
    uint8_t *panel = spare + tile_copy_bytes(layout);
    int64_t size = unpacked_bytes(layout), each = operands_of(call);
    for (int64_t k = 0; k < last - first; k++) unpack_tile((Unpacked *)(panel + k * size), call, layout, first + k, spare);
    for (int64_t band = 0, operands = batch->count * each; band * BAND < operands; band++)
        for (int64_t k = 0; k < last - first; k++) {
            const Unpacked *tile = (const Unpacked *)(panel + k * size);
            const Run *runs = (const Run *)batch->columns + band * (layout->padded / RUN);
            words sums[BAND][TILE_VECTORS];
            float centre = multiply_band(sums, tile, runs, DIVIDE_UP(layout->coded, RUN));
            for (int t = 0; t < MIN(BAND, operands - band * BAND); t += each) {
                vec products[TILE_VECTORS];
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                    products[v] = as_floats(sums[t][v]);
                    if (each == 2) products[v] += as_floats(sums[t + 1][v]) * FINER;
                }
                write_tile(call, batch, (band * BAND + t) >> (each - 1), &tile->rows, products, centre);
            }
        }
}

/* Float activations: each tile is decoded to floats, and four of its rows at a time meet two tokens. */
ROUTINE void float_tiles(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, uint8_t *spare
) {
    int64_t stride = layout->padded + STRIP, vectors = DIVIDE_UP(layout->coded, WIDTH);
    float *weights = (float *)(spare + tile_copy_bytes(layout));
    for (int64_t tile = first; tile < last; tile++) {
        Stream stream = find_stream(call, layout, tile, spare);
        TileRows rows;
        gather_rows(&rows, call, layout, tile);
        for (int i = 0; i < TILE; i++) decode_levels(weights + i * stride, &stream, i, 1);
        for (int64_t t = 0; t < batch->count; t += 2) {
            int count = MIN(2, batch->count - t);
            const float *x = (const float *)batch->columns + t * layout->padded;
            const vec *tokens[2] = {(const vec *)x, (const vec *)(x + (count - 1) * layout->padded)};
            float products[2][TILE];
            for (int i = 0; i < TILE; i += 4) {
                vec sums[2][4] = {{{0}}};
                for (int64_t v = 0; v < vectors; v++)
                    UNROLLED for (int k = 0; k < 8; k++)
                        sums[k % 2][k / 2] += ((const vec *)(weights + (i + k / 2) * stride))[v] * tokens[k % 2][v];
                UNROLLED for (int k = 0; k < 8; k++) products[k % 2][i + k / 2] = total(sums[k % 2][k / 2]);
            }
            for (int k = 0; k < count; k++) write_tile(call, batch, t + k, &rows, (const vec *)products[k], 0);
        }
    }
}

/* Tiles [first, last), times the batch. */
ROUTINE void batch_product(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, float *own
) {
    if (batch->form == AS_BYTES) stream_tiles(call, layout, batch, first, last, (uint8_t *)own);
    else if (batch->form == AS_BANDS) panel_tiles(call, layout, batch, first, last, (uint8_t *)own);
    else float_tiles(call, layout, batch, first, last, (uint8_t *)own);
}
