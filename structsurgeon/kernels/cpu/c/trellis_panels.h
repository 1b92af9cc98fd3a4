/* The trellis core's int8 matmul with many tokens. Included once for each instruction set.
 *
 * The lanes hold a tile's rows, and each word of a token's codes is broadcast across them. */

/* A tile of a panel. Each word of `levels` holds four consecutive columns of one row. */
typedef struct {
    TileRows rows;
    int bits, refined; /* of a level, and whether it meets the fine codes too */
    int32_t (*levels)[TILE];
    int32_t *energies; /* for each run, the most that the squares of one 16-bit sum's (level - 64) add up to */
} Unpacked;

_Static_assert(sizeof(Unpacked) <= UNPACKED_HEAD, "An unpacked tile must fit its space.");

INLINE void unpack_stream(int32_t (*restrict to)[TILE], const Stream *stream, const int q) {
    Cursor cursor = first_columns(stream);
    uintptr_t ahead = first_ahead(stream);
    for (int64_t j = 0; j < cursor.stride; j += COLUMNS, to += WIDTH, advance(&cursor)) {
        ahead = read_ahead(ahead, q);
        UNROLLED for (int i = 0; i < TILE; i += 4) {
            words a = level_operand(&cursor, i, q), b = level_operand(&cursor, i + 1, q);
            words c = level_operand(&cursor, i + 2, q), d = level_operand(&cursor, i + 3, q);
            words ac[2] = {ZIP(a, c, FIRST_PAIRS), ZIP(a, c, SECOND_PAIRS)};
            words bd[2] = {ZIP(b, d, FIRST_PAIRS), ZIP(b, d, SECOND_PAIRS)};
            UNROLLED for (int k = 0; k < 4; k++) {
                words four = k % 2 ? ZIP(ac[k / 2], bd[k / 2], SECOND_PAIRS) : ZIP(ac[k / 2], bd[k / 2], FIRST_PAIRS);
                UNROLLED for (int part = 0; part < WIDTH / 4; part++)
                    *(quad *)&to[4 * part + k][i] = quad_of(four, part);
            }
        }
    }
}

/* For one run. level * (level - 128) is (level - 64)^2 - 4096, and 16 times 4096 is zero in 16 bits. The sums start
 * at -1, so that the largest, 65536, fits. */
INLINE int32_t energy_of(const int32_t (*levels)[TILE]) {
    partials sums[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        sums[v] = (partials){0} - 1;
        UNROLLED for (int k = 0; k < RUN_WORDS; k++) {
            words level = ((const words *)levels[k])[v];
            sums[v] = add_products(sums[v], level, level | (int32_t)0x80808080, 7);
        }
    }
    uint16_t each[2 * TILE], most = 0;
    memcpy(each, sums, sizeof(each));
    _Pragma("GCC unroll 1") for (int lane = 0; lane < 2 * TILE; lane++) most = MAX(most, each[lane]);
    return most + 1;
}

ROUTINE void unpack_tile(Unpacked *to, const Call *call, const Layout *layout, int64_t tile, uint8_t *spare) {
    Stream stream = find_stream(call, layout, tile, spare);
    int64_t decoded = ROUND_UP(layout->coded, COLUMNS);
    gather_rows(&to->rows, call, layout, tile);
    to->bits = level_bits(stream.rate), to->refined = is_refined(call, stream.rate);
    to->levels = (void *)((char *)to + UNPACKED_HEAD), to->energies = to->levels[layout->padded / 4];
    WITH_RATE(q, stream.rate, unpack_stream(to->levels, &stream, q))
    memset(to->levels[decoded / 4], 0, (layout->padded - decoded) * TILE);
    for (int64_t r = 0; NARROW_SUMS && to->bits == 7 && r < DIVIDE_UP(layout->coded, RUN); r++)
        to->energies[r] = energy_of(to->levels + r * RUN_WORDS);
}

/* Where one vector holds a tile, loading the codes would take longer than the products. So two tiles share them. */
enum { TILES_AT_ONCE = TILE_VECTORS == 1 && !NARROW_SUMS ? 2 : 1, ROW_VECTORS = TILES_AT_ONCE * TILE_VECTORS };

typedef words BandSums[BAND][ROW_VECTORS];

#define EACH_SUM UNROLLED for (int t = 0; t < BAND; t++) UNROLLED for (int v = 0; v < ROW_VECTORS; v++)

/* Sets `result` to the products of `count` runs, whose 32-bit sums stay in registers. A second tile's levels lie
 * `apart` bytes after the first's. */
INLINE void multiply_runs(
    BandSums result, const int32_t (*levels)[TILE], int64_t apart, const Run *run, int64_t count, const int bits
) {
    BandSums sums;
    EACH_SUM sums[t][v] = (words){0};
    for (const Run *end = run + count; run < end; run++)
        _Pragma("GCC unroll 2") for (int k = 0; k < RUN_WORDS; k++, levels++) {
            words rows[ROW_VECTORS];
            UNROLLED for (int v = 0; v < ROW_VECTORS; v++) {
                rows[v] = *(const words *)((const char *)levels + v * (TILES_AT_ONCE > 1 ? apart : 4 * WIDTH));
                KEEP(rows[v]);
            }
            EACH_SUM {
                sums[t][v] = add_dots(sums[t][v], rows[v], (words){0} + run->codes[t][k], bits);
                KEEP(sums[t][v]);
            }
        }
    EACH_SUM result[t][v] = sums[t][v];
}

ROUTINE void multiply_wide(
    BandSums sums, const int32_t (*levels)[TILE], int64_t apart, const Run *runs, int64_t count, int bits
) {
    if (NARROW_SUMS && bits == 7) multiply_runs(sums, levels, apart, runs, count, 7);
    else multiply_runs(sums, levels, apart, runs, count, 8);
}

#if NARROW_SUMS
/* Widening each product would cost half as much again. So where the energies allow it, a run is summed in 16 bits. The
 * sum wraps on the way, but it starts from the offset, and so ends at that of (level - 64) * code. By Cauchy and
 * Schwarz, the square of that is at most the product of the two energies. */
ROUTINE void multiply_narrow(BandSums sums, const Unpacked *tile, const Run *run, int64_t count) {
    const int32_t (*levels)[TILE] = tile->levels, *energies = tile->energies;
    EACH_SUM sums[t][v] = (words){0};
    for (const Run *end = run + count; run < end; run++, levels += RUN_WORDS) {
        if (__builtin_expect((int64_t)run->energy * *energies++ > INT16_MAX * INT16_MAX, 0)) {
            BandSums wide;
            multiply_wide(wide, levels, 0, run, 1, 7);
            EACH_SUM sums[t][v] += wide[t][v] + run->whole_offsets[t];
            continue;
        }
        partials partial[BAND][TILE_VECTORS];
        EACH_SUM partial[t][v] = (partials)((words){0} + run->offsets[t]);
        _Pragma("GCC unroll 2") for (int k = 0; k < RUN_WORDS; k++) {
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

/* Many tokens: the tiles are unpacked to a panel, which then serves every band. */
ROUTINE void panel_tiles(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, uint8_t *spare
) {
    uint8_t *panel = spare + tile_copy_bytes(layout);
    int64_t size = unpacked_bytes(layout), tiles = last - first, room = layout->padded / RUN;
    int64_t count = DIVIDE_UP(layout->coded, RUN);
    for (int64_t k = 0; k < tiles; k++) unpack_tile((Unpacked *)(panel + k * size), call, layout, first + k, spare);
    for (int64_t t = 0; t < batch->count; t += BAND)
        for (int64_t k = 0; k < tiles; k += TILES_AT_ONCE) {
            const Unpacked *tile = (const Unpacked *)(panel + k * size);
            const Run *runs = (const Run *)batch->columns + t / BAND * batch->operands * room;
            int64_t together = MIN(TILES_AT_ONCE, tiles - k), apart = (together - 1) * size;
            int narrow = NARROW_SUMS && tile->bits == 7;
            BandSums sums, fine_sums;
#if NARROW_SUMS
            if (narrow) multiply_narrow(sums, tile, runs, count);
#endif
            if (!narrow) multiply_wide(sums, tile->levels, apart, runs, count, tile->bits);
            /* Fine codes have too much energy for narrow sums. The first tile has the higher rate. */
            if (tile->refined) multiply_wide(fine_sums, tile->levels, apart, runs + room, count, tile->bits);
            for (int v = 0; v < together; v++, tile = (const Unpacked *)((const char *)tile + apart)) {
                Products fine = {tile->refined ? fine_sums[0] + v : NULL, ROW_VECTORS, operand_centre(tile->bits)};
                Products coarse = {sums[0] + v, ROW_VECTORS, narrow ? centre_of(7) - 64 : fine.centre};
                write_tile(call, batch, t, MIN(BAND, batch->count - t), &tile->rows, coarse, fine, 0);
            }
        }
}
