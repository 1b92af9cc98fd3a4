/* The trellis core's matmul with a few tokens, which meet each tile as it is decoded. Included once for each
 * instruction set. */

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

/* Shuffles within each 16 bytes of a vector are the cheap ones. These interleave two vectors so. */
#if WIDTH == 4
#define EACH_QUAD(indices) indices(0)
#elif WIDTH == 8
#define EACH_QUAD(indices) indices(0), indices(4)
#else
#define EACH_QUAD(indices) indices(0), indices(4), indices(8), indices(12)
#endif
#define FIRST_PAIRS(at) at, WIDTH + at, at + 1, WIDTH + at + 1
#define SECOND_PAIRS(at) at + 2, WIDTH + at + 2, at + 3, WIDTH + at + 3
#define ZIP(a, b, indices) SHUFFLE(a, b, EACH_QUAD(indices))

typedef int32_t quad __attribute__((vector_size(16), aligned(4), may_alias));

INLINE quad quad_of(words v, int k) { return (union { words all; quad each[WIDTH / 4]; }){v}.each[k]; }

INLINE words zipped_sums(words a, words b) { return ZIP(a, b, FIRST_PAIRS) + ZIP(a, b, SECOND_PAIRS); }

/* For each row of a tile, the sum of its lanes. */
INLINE void add_up(int32_t *totals, const words *sums) {
    UNROLLED for (int i = 0; i < TILE; i += 4) {
        words four = zipped_sums(zipped_sums(sums[i], sums[i + 2]), zipped_sums(sums[i + 1], sums[i + 3]));
        quad sum = quad_of(four, 0);
        UNROLLED for (int k = 1; k < WIDTH / 4; k++) sum += quad_of(four, k);
        *(quad *)(totals + i) = sum;
    }
}

/* The planes are read side by side, which the processor does not foresee. So each step asks for as many bytes as it
 * takes, in their order in memory, from the next tile on. */
INLINE uintptr_t first_ahead(const Stream *stream) {
    return (uintptr_t)stream->planes + MAX(stream->rate * stream->coded, READ_AHEAD);
}

INLINE uintptr_t read_ahead(uintptr_t ahead, const int q) {
    UNROLLED for (int line = 0; line < q * COLUMNS; line += 64) __builtin_prefetch((void *)(ahead + line), 0, 2);
    return ahead + q * COLUMNS;
}

/* Multiplies a tile by `count` operands as it is decoded. The lanes of result[operand][row] add up to the product. */
INLINE void multiply_stream(
    words (*restrict result)[TILE], const Stream *stream, const int8_t *x, int64_t padded, const int count, const int q
) {
    Cursor cursor = first_columns(stream);
    uintptr_t ahead = first_ahead(stream);
    words sums[2][TILE] = {{{0}}};
    for (const int8_t *end = x + cursor.stride; x < end; x += COLUMNS, advance(&cursor)) {
        ahead = read_ahead(ahead, q);
        UNROLLED for (int i = 0; i < TILE; i++) {
            words levels = level_operand(&cursor, i, q);
            UNROLLED for (int t = 0; t < count; t++) {
                sums[t][i] = add_dots(sums[t][i], levels, *(const words *)(x + t * padded), level_bits(q));
            }
        }
    }
    UNROLLED for (int t = 0; t < count; t++)
        UNROLLED for (int i = 0; i < TILE; i++) result[t][i] = sums[t][i];
}

ROUTINE void multiply_one(words (*sums)[TILE], const Stream *stream, const int8_t *x) {
    WITH_RATE(q, stream->rate, multiply_stream(sums, stream, x, 0, 1, q))
}

ROUTINE void multiply_two(words (*sums)[TILE], const Stream *stream, const int8_t *x, int64_t padded) {
    WITH_RATE(q, stream->rate, multiply_stream(sums, stream, x, padded, 2, q))
}

/* A few tokens: the time goes into reading and decoding the codes. */
ROUTINE void stream_tiles(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, uint8_t *spare
) {
    for (int64_t tile = first; tile < last; tile++) {
        Stream stream = find_stream(call, layout, tile, spare);
        if (tile == first) prefetch(stream.planes, READ_AHEAD);
        TileRows rows;
        gather_rows(&rows, call, layout, tile);
        int64_t each = 1 + is_refined(call, stream.rate), operands = batch->count * each;
        int64_t apart = layout->padded * batch->operands / each;
        words sums[FEW_OPERANDS][TILE], totals[FEW_OPERANDS][TILE_VECTORS];
        for (int64_t k = 0; k < operands; k += 2) {
            const int8_t *x = (const int8_t *)batch->columns + k * apart;
            if (k + 1 < operands) multiply_two(sums + k, &stream, x, apart);
            else multiply_one(sums + k, &stream, x);
        }
        for (int64_t k = 0; k < operands; k++) add_up((int32_t *)totals[k], sums[k]);
        Products coarse = {totals[0], each * TILE_VECTORS, operand_centre(level_bits(stream.rate))}, fine = coarse;
        fine.at = each == 2 ? totals[1] : NULL;
        write_tile(call, batch, 0, batch->count, &rows, coarse, fine, 0);
    }
}
