/* The matmul with many tokens, one to a lane. Included once for each instruction set.
 *
 * A panel of a job's rows is unpacked, to bytes or to floats, and then serves every strip. A band is the rows whose
 * sums fill the registers. */

enum {
    STRIP_VECTORS = STRIP / WIDTH,
    BYTE_BAND = REGISTERS / 2 / STRIP_VECTORS > 8 ? 8 : REGISTERS / 2 / STRIP_VECTORS,
    FLOAT_BAND = 12 / STRIP_VECTORS,
    FLOAT_STRIPS = STRIP_VECTORS == 1 ? 2 : 1, /* so that a weight, once loaded, serves two vectors */
    FLOAT_STRIDE = PANEL / 4 + STRIP,
};

/* One group of a band, in a panel of bytes. */
typedef struct {
    int32_t codes[BYTE_BAND][GROUP / 4];
} Band;

/* A job's rows in rising order of bits, so that few rows share a band with one of more bits, which is slower. */
typedef struct {
    const uint8_t *codes[ROW_BLOCK];
    uint8_t places[ROW_BLOCK], widths[ROW_BLOCK];
    float centres[ROW_BLOCK];
} Sorted;

typedef struct {
    Band bands[ROW_BLOCK / BYTE_BAND][PANEL / GROUP];
    float steps[ROW_BLOCK / BYTE_BAND][PANEL / GROUP][BYTE_BAND];
} BytePanel;

_Static_assert(sizeof(BytePanel) <= PANEL_FLOATS * sizeof(float), "A panel must fit its space.");

ROUTINE void enter_strip(const Call *call, const Strip *strip, float *own) {
    int64_t n = call->inputs, groups = DIVIDE_UP(n, GROUP);
    read_strip(call, strip->x, call->x, strip->first_token);
    mix_strip(&call->in_mixer, strip->x, n);
    if (call->core != LOW_BIT) return;
    for (int64_t j = 0; j < n; j++)
        for (int v = 0; v < STRIP_VECTORS; v++) ((vec *)(strip->x + j * STRIP))[v] *= call->low_bit.column_scales.at[j];
    memset(strip->x + n * STRIP, 0, (groups * GROUP - n) * STRIP * sizeof(float));
    if (call->rounded) round_strip(strip, groups, (int32_t *)own);
}

/* Places past the last row repeat it, and their sums go where nothing reads them. */
INLINE void sort_rows(const Call *call, const Rows *rows, Sorted *sorted) {
    const uint8_t *widths = call->low_bit.widths + rows->first, *row = rows->codes;
    int count = rows->last - rows->first, next[10] = {0};
    for (int i = 0; i < count; i++) next[widths[i] + 1]++;
    for (int width = 1; width < 10; width++) next[width] += next[width - 1];
    for (int i = 0; i < count; row += widths[i++] * DIVIDE_UP(call->inputs, 8)) {
        int k = next[widths[i]]++;
        sorted->codes[k] = row, sorted->places[k] = i, sorted->widths[k] = widths[i];
        sorted->centres[k] = operand_centre(widths[i]);
    }
    for (int k = count; k < ROW_BLOCK; k++)
        sorted->places[k] = k, sorted->widths[k] = sorted->widths[count - 1], sorted->centres[k] = 0;
}

INLINE void unpack_row(
    Band *bands, int r, const uint8_t *row, int64_t line, int64_t first, int64_t last, const int width
) {
    for (int64_t group = first; group < last; group++, bands++) {
        uint8_t spare[GROUP];
        Planes planes = any_group(row, line, group, spare, width);
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) ((words *)bands->codes[r])[v] = operand(planes, v, width);
    }
}

/* Groups [first, last). */
ROUTINE void unpack_bytes(
    const Call *call, const Rows *rows, const Sorted *sorted, int64_t first, int64_t last, BytePanel *panel
) {
    int64_t line = DIVIDE_UP(call->inputs, 8), groups = DIVIDE_UP(line, 8), count = rows->last - rows->first;
    for (int k = 0; k < ROUND_UP(count, BYTE_BAND); k++) {
        int band = k / BYTE_BAND, r = k % BYTE_BAND, source = MIN(k, count - 1);
        const uint8_t *row = sorted->codes[source];
        const uint8_t *scales = call->low_bit.scales + (rows->first + sorted->places[source]) * groups;
        WITH_CONSTANT(bits, sorted->widths[k], unpack_row(panel->bands[band], r, row, line, first, last, bits))
        for (int64_t g = first; g < last; g++) panel->steps[band][g - first][r] = from_bits(STEP_BITS(scales[g]));
    }
}

/* Adds one group of a band, no row of which has more than `width` bits, to the rows of `out`. */
INLINE void add_block(
    float *out, const Band *band, const float *steps, const float *centres, const Block *block, const int width
) {
    const int run = run_length(width);
    words sums[BYTE_BAND][STRIP_VECTORS] = {{{0}}};
    _Pragma("GCC unroll 4") for (int first = 0; first < GROUP / 4; first += run) {
        partials partial[BYTE_BAND][STRIP_VECTORS] = {{{0}}};
        UNROLLED for (int k = first; k < first + run; k++) {
            words x[STRIP_VECTORS];
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                x[v] = ((const words *)block->codes[k])[v];
                KEEP(x[v]);
            }
            UNROLLED for (int r = 0; r < BYTE_BAND; r++) {
                words codes = (words){0} + band->codes[r][k];
                UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                    partial[r][v] = add_products(partial[r][v], codes, x[v], width);
                    KEEP(partial[r][v]);
                }
            }
        }
        UNROLLED for (int r = 0; r < BYTE_BAND; r++)
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
                sums[r][v] += settled(partial[r][v]);
    }
    UNROLLED for (int r = 0; r < BYTE_BAND; r++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            vec centred = as_floats(sums[r][v]) - centres[r] * ((const vec *)block->sums)[v];
            ((vec *)(out + r * STRIP))[v] += centred * (steps[r] * ((const vec *)block->steps)[v]);
        }
}

INLINE void add_band(
    float *out, const BytePanel *panel, const Sorted *sorted, int band, const Strip *strip, int64_t first, int64_t last,
    const int width
) {
    for (int64_t g = first; g < last; g++)
        for (const Block *block = strip->coarse + g;; block = strip->fine + g) {
            add_block(out, &panel->bands[band][g - first], panel->steps[band][g - first],
                      sorted->centres + band * BYTE_BAND, block, width);
            __asm__ volatile("" ::: "memory"); /* Else `out` is kept a second time, on the stack. */
            if (block != strip->coarse + g || !strip->refined[g]) break;
        }
}

/* `sums` is [strip][ROW_BLOCK][STRIP], zeroed. */
ROUTINE void byte_panels(
    const Call *call, const Strip *strips, int64_t count, const Rows *rows, float *sums, void *panel
) {
    int64_t groups = DIVIDE_UP(call->inputs, GROUP), each = DIVIDE_UP(groups, DIVIDE_UP(groups, PANEL / GROUP));
    Sorted sorted;
    sort_rows(call, rows, &sorted);
    for (int64_t first = 0; first < groups; first += each) {
        int64_t last = MIN(first + each, groups);
        unpack_bytes(call, rows, &sorted, first, last, panel);
        for (int64_t s = 0; s < count; s++)
            for (int band = 0; band * BYTE_BAND < rows->last - rows->first; band++) {
                float *out = sums + (s * ROW_BLOCK + band * BYTE_BAND) * STRIP;
                int widest = sorted.widths[(band + 1) * BYTE_BAND - 1];
#define ADD_BAND(width) add_band(out, panel, &sorted, band, strips + s, first, last, width)
                if (!NARROW_SUMS || widest <= 3) ADD_BAND(3);
                else if (widest == 4) ADD_BAND(4);
                else if (widest == 5) ADD_BAND(5);
                else if (widest == 6) ADD_BAND(6);
                else ADD_BAND(8);
#undef ADD_BAND
            }
    }
    for (int64_t s = 0; s < count; s++) {
        float *out = sums + s * ROW_BLOCK * STRIP, *in_order = memcpy(panel, out, ROW_BLOCK * STRIP * sizeof(float));
        for (int k = 0; k < ROW_BLOCK; k++) copy(out + sorted.places[k] * STRIP, in_order + k * STRIP, STRIP);
    }
}

INLINE void add_float_band(
    float *out, const float *weights, const Strip *strips, int64_t first, int64_t last, const int count
) {
    vec sums[FLOAT_BAND][FLOAT_STRIPS][STRIP_VECTORS] = {{{{0}}}};
    for (int64_t j = first; j < last; j++, weights++)
        UNROLLED for (int r = 0; r < FLOAT_BAND; r++)
            UNROLLED for (int s = 0; s < count; s++)
                UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
                    sums[r][s][v] += weights[r * FLOAT_STRIDE] * ((const vec *)(strips[s].x + j * STRIP))[v];
    UNROLLED for (int r = 0; r < FLOAT_BAND; r++)
        UNROLLED for (int s = 0; s < count; s++)
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
                ((vec *)(out + (s * ROW_BLOCK + r) * STRIP))[v] += sums[r][s][v];
}

/* Columns [first, last) of a band, times the next of `left` strips. Inlined, it would be short of registers. */
ROUTINE void float_band(
    float *out, const float *weights, const Strip *strips, int64_t left, int64_t first, int64_t last
) {
    if (left >= FLOAT_STRIPS) add_float_band(out, weights, strips, first, last, FLOAT_STRIPS);
    else add_float_band(out, weights, strips, first, last, 1);
}

/* The same in float, for either core. `starts` is where each row of a sparse one begins. */
ROUTINE void float_panels(
    const Call *call, const Strip *strips, int64_t count, const Rows *rows, const int64_t *starts, float *sums,
    float *panel
) {
    int64_t n = call->inputs, height = rows->last - rows->first, next[ROW_BLOCK];
    if (call->core == SPARSE) memcpy(next, starts + rows->first, height * sizeof(int64_t));
    memset(panel + height * FLOAT_STRIDE, 0, (ROUND_UP(height, FLOAT_BAND) - height) * FLOAT_STRIDE * sizeof(float));
    for (int64_t first = 0; first < n; first += PANEL / 4) {
        int64_t last = MIN(first + PANEL / 4, n);
        const uint8_t *row = rows->codes;
        for (int64_t r = 0, i = rows->first; r < height; r++, i++) {
            if (call->core == SPARSE) {
                unpack_sparse(call, i, first, last, next + r, panel + r * FLOAT_STRIDE);
                continue;
            }
            decode_groups(call, panel + r * FLOAT_STRIDE, i, row, first / GROUP, DIVIDE_UP(last, GROUP));
            row += call->low_bit.widths[i] * DIVIDE_UP(n, 8);
        }
        for (int64_t s = 0; s < count; s += FLOAT_STRIPS)
            for (int64_t r = 0; r < height; r += FLOAT_BAND)
                float_band(sums + (s * ROW_BLOCK + r) * STRIP, panel + r * FLOAT_STRIDE, strips + s, count - s,
                           first, last);
    }
}

ROUTINE void strip_product(
    const Call *call, const Strip *strips, int64_t count, const Rows *rows, const int64_t *starts, float *own
) {
    const LowBit *core = &call->low_bit;
    float *sums = memset(own + PANEL_FLOATS, 0, count * ROW_BLOCK * STRIP * sizeof(float));
    if (call->core == LOW_BIT && call->rounded) byte_panels(call, strips, count, rows, sums, own);
    else float_panels(call, strips, count, rows, starts, sums, own);
    for (int64_t k = rows->first_outlier; k < rows->last_outlier; k++) {
        int64_t r = core->positions[k] / call->inputs - rows->first, j = core->positions[k] % call->inputs;
        float value = float_at(&core->values, k);
        for (int64_t s = 0; s < count; s++)
            step(sums + (s * ROW_BLOCK + r) * STRIP, strips[s].x + j * STRIP, value, 1, STRIP);
    }
    for (int64_t s = 0; s < count; s++, sums += ROW_BLOCK * STRIP) {
        if (strips[s].out) memcpy(strips[s].out + rows->first * STRIP, sums, ROW_BLOCK * STRIP * sizeof(float));
        else write_strip(call, sums, strips[s].first_token, rows->first, rows->last);
    }
}
