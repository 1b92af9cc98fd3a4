/* The tokens' way into and out of the trellis core. Included once for each instruction set.
 *
 * After the butterfly no channel stands out, so one scale serves a whole token. */

enum {
    TILE_VECTORS = TILE / WIDTH,
    BAND = WIDTH == 16 ? 12 : WIDTH == 8 ? 6 : REGISTERS / 8, /* tokens whose sums fill the registers */
    RUN_WORDS = RUN / 4,
};

/* RUN columns of a band. All but the codes is for `multiply_narrow`, where the first two columns of each word go to one
 * 16-bit sum, and the last two to another. */
typedef struct {
    int32_t codes[BAND][RUN_WORDS];
    int32_t offsets[BAND];       /* for each of the two sums, -64 times its codes, in 16 bits */
    int32_t whole_offsets[BAND]; /* the same for both together, in 32 */
    int32_t energy;              /* the most that the squares of one sum's codes add up to */
} Run;

_Static_assert(sizeof(Run) <= BAND * RUN_BYTES && BUNDLE % BAND == 0, "Bands must fit their space.");

INLINE int is_refined(const Call *call, int rate) { return call->trellis.refined && rate >= call->trellis.refined; }

/* Leaves in `z` what the codes miss, and returns their sum. */
ROUTINE int32_t quantize(int8_t *restrict codes, float *restrict z, int64_t count, float scale) {
    float inverse = inverse_of(scale);
    int32_t sum = 0;
    for (int64_t j = 0; j < count; j++) {
        float nearest = z[j] * inverse + 0x1.8p23f;
        int32_t code = (int32_t)(bits_of(nearest) << 24) >> 24;
        codes[j] = code, sum += code, z[j] -= code * scale;
    }
    return sum;
}

typedef int16_t run_halves __attribute__((vector_size(RUN), aligned(1), may_alias));
typedef uint16_t unsigned_run_halves __attribute__((vector_size(RUN)));
typedef uint32_t run_words __attribute__((vector_size(RUN)));

/* Adding 256 to each pair of codes keeps both halves of a word positive, so that whole words can be summed. */
INLINE void measure_run(Run *run, int place, const int8_t *codes) {
    run_halves both = *(const run_halves *)codes, even = (run_halves)((unsigned_run_halves)both << 8) >> 8;
    run_halves odd = both >> 8;
    run_words sums = (run_words)(even + odd + 256);
    run_words squares = (run_words)((unsigned_run_halves)(even * even) + (unsigned_run_halves)(odd * odd));
    uint32_t sum = 0, first = 0, second = 0;
    for (int k = 0; k < RUN_WORDS; k++) sum += sums[k], first += squares[k] & 0xffff, second += squares[k] >> 16;
    int32_t low = (int32_t)(sum & 0xffff) - 256 * RUN_WORDS, high = (int32_t)(sum >> 16) - 256 * RUN_WORDS;
    run->offsets[place] = (uint32_t)(-64 * high) << 16 | (uint16_t)(-64 * low);
    run->whole_offsets[place] = -64 * (low + high);
    run->energy = MAX(run->energy, (int32_t)MAX(first, second));
}

/* Copies a token's codes to their place in its band. The first clears the band, which may not be filled. */
ROUTINE void join_band(const Batch *batch, int64_t t, int fine, const int8_t *codes, int64_t count) {
    Run *runs = (Run *)batch->columns + (t / BAND * batch->operands + fine) * count;
    int place = t % BAND;
    if (!place && (NARROW_SUMS || t + BAND > batch->count)) memset(runs, 0, count * sizeof(Run));
    for (int64_t r = 0; r < count; r++, codes += RUN) {
        memcpy(runs[r].codes[place], codes, RUN);
        if (NARROW_SUMS && !fine) measure_run(runs + r, place, codes);
    }
}

/* Takes token `t` of the batch from after the fitted mixer. `x` and `spare` have room for whole vectors. */
ROUTINE void enter_mixed(
    const Call *call, const Layout *layout, const Batch *batch, int64_t t, float *x, float *spare
) {
    int64_t n = call->inputs, m = layout->coded, padded = layout->padded;
    Summary *summary = batch->summaries + t;
    for (int64_t j = 0; j < n; j++) x[j] *= call->trellis.column_scales.at[j];
    float *z = butterfly(x, spare, layout->hashes, n, 0);
    *summary = (Summary){1};
    memcpy(summary->tail, z + m, (n - m) * sizeof(float));
    memset(z + m, 0, (padded - m) * sizeof(float));
    if (batch->form == AS_FLOATS) {
        memcpy((float *)batch->columns + t * padded, z, padded * sizeof(float));
        return;
    }
    int32_t size = 0;
    for (int64_t j = 0; j < padded; j++) size = MAX(size, size_of(z[j]));
    summary->scale = step_for(size);
    for (int fine = 0; fine < batch->operands; fine++) {
        int8_t *codes = (int8_t *)(z == x ? spare : x);
        if (batch->form == AS_BYTES) codes = (int8_t *)batch->columns + (t * batch->operands + fine) * padded;
        summary->sums[fine] = quantize(codes, z, padded, (fine ? FINER : 1) * summary->scale);
        if (batch->form == AS_BANDS) join_band(batch, t, fine, codes, padded / RUN);
    }
}

/* Tokens [first, last) of the batch: at most a BUNDLE, and from the start of one if the batch is in bands. */
ROUTINE void enter_batch(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, float *own
) {
    int64_t n = call->inputs, room = ROUND_UP(n, PADDING);
    float *spare = own + room, *strip = spare + room, *tokens = strip + STRIP * room;
    if (!call->in_mixer.depth || last - first < 4) { /* A strip that is mostly empty would not pay. */
        for (int64_t t = first; t < last; t++) {
            read_floats(own, call->x, (batch->first_token + t) * n, n, call->type);
            mix_token(&call->in_mixer, own, n);
            enter_mixed(call, layout, batch, t, own, spare);
        }
        return;
    }
    read_strip(call, strip, call->x, batch->first_token + first);
    mix_strip(&call->in_mixer, strip, n);
    transpose(tokens, room, strip, STRIP, n, STRIP);
    for (int64_t t = first; t < last; t++) enter_mixed(call, layout, batch, t, tokens + (t - first) * room, spare);
}

/* What a tile's rows have besides their codes. */
typedef struct {
    int64_t first_place;
    float scales[TILE], bias[TILE], tail[MOST_TAIL][TILE];
} TileRows;

ROUTINE void gather_rows(TileRows *rows, const Call *call, const Layout *layout, int64_t tile) {
    const Trellis *core = &call->trellis;
    const int32_t *order = layout->order + tile * TILE;
    rows->first_place = tile * TILE;
    for (int i = 0; i < TILE; i++) {
        rows->scales[i] = from_bits(STEP_BITS(core->scales[order[i]]));
        rows->bias[i] = call->bias.at ? call->bias.at[order[i]] : 0;
    }
    for (int64_t k = 0; k < core->tail_columns; k++) {
        uint16_t halves[TILE];
        for (int i = 0; i < TILE; i++) halves[i] = tail_at(core, order[i], k);
        _Pragma("GCC unroll 1") for (int i = 0; i < TILE; i++) rows->tail[k][i] = from_float16(halves[i]);
    }
}

/* A tile's sums of levels times codes, for each of some tokens. */
typedef struct {
    const words *at; /* none, for the fine codes of a tile that is not refined */
    int64_t stride;
    float centre; /* what stands for a level of zero */
} Products;

/* Finishes a tile's outputs for `tokens` tokens of the batch, from `first`. They go to y in the order of the tiles, so
 * that threads write apart. `restore_order` then moves them to their rows. Products are floats if `exact`. */
INLINE void write_tile(
    const Call *call, const Batch *batch, int64_t first, int64_t tokens, const TileRows *rows, Products coarse,
    Products fine, const int exact
) {
    const Summary *summary = batch->summaries + first;
    int64_t outputs = call->outputs, count = MIN(TILE, outputs - rows->first_place), tail = call->trellis.tail_columns;
    int64_t at = (batch->first_token + first) * outputs + rows->first_place;
    float spare[TILE], *y = call->type == FLOAT32 && count == TILE ? call->y : NULL;
    for (int64_t t = 0; t < tokens; t++, summary++, at += outputs) {
        vec all[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            words sums = coarse.at[t * coarse.stride + v];
            if (exact) all[v] = (vec)sums;
            else all[v] = as_floats(sums) - coarse.centre * summary->sums[0];
            if (fine.at) all[v] += (as_floats(fine.at[t * fine.stride + v]) - fine.centre * summary->sums[1]) * FINER;
            all[v] *= summary->scale;
        }
        _Pragma("GCC unroll 1") for (int64_t k = 0; k < tail; k++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                all[v] += ((const vec *)rows->tail[k])[v] * summary->tail[k];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            ((vec *)(y ? y + at : spare))[v] = all[v] * ((const vec *)rows->scales)[v] + ((const vec *)rows->bias)[v];
        if (!y) write_floats(call->y, spare, at, count, call->type);
    }
}

ROUTINE void restore_order(const Call *call, const Layout *layout, int64_t token, float *own) {
    const int32_t *order = layout->order;
    int64_t rows = call->outputs;
    if (call->type == FLOAT32) {
        float *y = (float *)call->y + token * rows, *sorted = memcpy(own, y, rows * sizeof(float));
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < rows; i++) y[order[i]] = sorted[i];
    } else {
        uint16_t *y = (uint16_t *)call->y + token * rows, *sorted = memcpy(own, y, rows * sizeof(uint16_t));
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < rows; i++) y[order[i]] = sorted[i];
    }
}
