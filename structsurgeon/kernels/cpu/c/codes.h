/* Reading the grouped core's rows, whose layout formats/grouped.py defines. Included once for each instruction set. */

enum { GROUP_VECTORS = GROUP / sizeof(words) };

/* Runs `statement` with `bits` a constant equal to `width`. */
#define WITH_CONSTANT(bits, width, statement)               \
    switch (width) {                                        \
        case 2: { const int bits = 2; statement; } break;   \
        case 3: { const int bits = 3; statement; } break;   \
        case 4: { const int bits = 4; statement; } break;   \
        case 5: { const int bits = 5; statement; } break;   \
        case 6: { const int bits = 6; statement; } break;   \
        default: { const int bits = 8; statement; }         \
    }

/* A whole group's bytes in the plane of its low bits, and in that of the others. */
typedef struct {
    const uint8_t *low, *high;
} Planes;

/* Where each ROW_BLOCK begins in the codes. False if a bit width is unknown, or the codes are not of that length. */
ROUTINE int find_blocks(const Call *call, int64_t *starts) {
    const uint8_t *widths = call->low_bit.widths;
    int64_t start = 0, m = call->outputs;
    uint8_t unknown = 0;
    for (int64_t i = 0; i < m; i++) unknown |= ((uint8_t)(widths[i] - 2) > 6) | (widths[i] == 7);
    for (int64_t first = 0; first < m; first += ROW_BLOCK) {
        uint16_t bits = 0;
        if (first + ROW_BLOCK <= m) for (int i = 0; i < ROW_BLOCK; i++) bits += widths[first + i];
        else for (int64_t i = first; i < m; i++) bits += widths[i];
        *starts++ = start;
        start += bits * DIVIDE_UP(call->inputs, 8);
    }
    return !unknown && start == call->low_bit.code_bytes;
}

INLINE int low_bits(const int width) { return width == 8 ? 8 : width & 4 ? 4 : 2; }
INLINE float centre_of(int width) { return ((1 << width) - 1) * 0.5f; }

/* A stored scale is a float's exponent, less 103, and its three leading digits. */
#define STEP_BITS(scale) (((scale) + (103 << 3)) << 20)

INLINE Planes whole_group(const uint8_t *row, int64_t line, int64_t group, const int width) {
    const int low = low_bits(width);
    return (Planes){row + 8 * low * group, row + low * line + 8 * (width - low) * group};
}

/* A short group's plane of `count` bytes for each bit, laid out in `to` as a whole group's, which must be zero. */
INLINE void lengthen(uint8_t *to, const uint8_t *from, int count, const int bits) {
    for (int shift = 0, column = 0; bits && shift < 8; shift += bits)
        for (int at = 0; at < count * bits; at++, column++)
            to[column % (8 * bits)] |= (from[at] >> shift & ((1 << bits) - 1)) << bits * (column / (8 * bits));
}

ROUTINE void lengthen_group(uint8_t *spare, Planes planes, int count, int width) {
    memset(spare, 0, GROUP);
    WITH_CONSTANT(bits, width, lengthen(spare, planes.low, count, low_bits(bits));
                  lengthen(spare + 8 * low_bits(bits), planes.high, count, bits - low_bits(bits)))
}

/* Any group of a row that has `line` bytes for each bit. A short one is copied to the GROUP bytes of `spare`. */
INLINE Planes any_group(const uint8_t *row, int64_t line, int64_t group, uint8_t *spare, const int width) {
    Planes planes = whole_group(row, line, group, width);
    if (__builtin_expect(8 * group + 8 <= line, 1)) return planes;
    lengthen_group(spare, planes, line - 8 * group, width);
    return (Planes){spare, spare + 8 * low_bits(width)};
}

/* What a plane of `bits` holds for vector `v` of a group, one column to a byte, moved up to bit `place`. */
INLINE words plane_vector(const uint8_t *plane, const int v, const int bits, const int place) {
    const int size = 8 * bits, first = v * sizeof(words), last = first + sizeof(words) - 1;
    const uint64_t mask = 0x0101010101010101u * ((1u << bits) - 1);
    pairs fields = size < 4 * WIDTH ? (pairs)repeated(plane, size) : (pairs)*(const words *)(plane + first % size);
    pairs shifts;
    UNROLLED for (int lane = 0; lane < WIDTH / 2; lane++) shifts[lane] = (first + 8 * lane) / size * bits;
    if (first / size * bits >= place) return (words)(fields >> (shifts - place) & mask << place);
    if (last / size * bits <= place) return (words)(fields << (place - shifts) & mask << place);
    return (words)((fields >> shifts & mask) << place);
}

INLINE words codes_vector(Planes planes, const int v, const int width) {
    const int low = low_bits(width);
    words codes = plane_vector(planes.low, v, low, 0);
    if (width > low) codes |= plane_vector(planes.high, v, width - low, low);
    return codes;
}

/* The codes as `add_products` takes them, and the value among them that stands for zero. */
INLINE words operand(Planes planes, const int v, const int width) {
    return codes_vector(planes, v, width) ^ (SIGNED_BYTES && width == 8 ? (int32_t)0x80808080 : 0);
}

INLINE float operand_centre(int width) { return centre_of(width) - (SIGNED_BYTES && width == 8 ? 128 : 0); }

/* How many products `add_products` can take before `settled`. A 16-bit sum has room for 256 * 127. */
INLINE int run_length(const int width) { return NARROW_SUMS && width > 3 ? MAX(128 >> width, 1) : GROUP / 4; }

INLINE void decode_run(
    float *to, const uint8_t *row, const uint8_t *scales, int64_t line, int64_t first, int64_t last, const int width
) {
    for (int64_t group = first; group < last; group++, to += GROUP) {
        uint8_t spare[GROUP], codes[GROUP];
        Planes planes = any_group(row, line, group, spare, width);
        float step = from_bits(STEP_BITS(scales[group])), offset = -centre_of(width) * step;
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) ((words *)codes)[v] = codes_vector(planes, v, width);
        UNROLLED for (int j = 0; j < GROUP; j += WIDTH)
            *(vec *)(to + j) = as_floats(widened(codes + j)) * step + offset;
    }
}

/* Groups [first, last) of row `i`, whose codes are at `row`, with no outliers and no column scales. */
ROUTINE void decode_groups(const Call *call, float *to, int64_t i, const uint8_t *row, int64_t first, int64_t last) {
    const uint8_t *scales = call->low_bit.scales + i * DIVIDE_UP(call->inputs, GROUP);
    int64_t line = DIVIDE_UP(call->inputs, 8);
    WITH_CONSTANT(bits, call->low_bit.widths[i], decode_run(to, row, scales, line, first, last, bits))
}

/* Writes the rows of the matrix to y, from its row `to` on. */
ROUTINE void decode(const Call *call, const Rows *rows, int64_t to, float *own) {
    const LowBit *core = &call->low_bit;
    const uint8_t *row = rows->codes;
    int64_t n = call->inputs, k = rows->first_outlier;
    for (int64_t i = rows->first; i < rows->last; row += core->widths[i++] * DIVIDE_UP(n, 8)) {
        decode_groups(call, own, i, row, 0, DIVIDE_UP(n, GROUP));
        for (; k < rows->last_outlier && core->positions[k] < (i + 1) * n; k++)
            own[core->positions[k] - i * n] += float_at(&core->values, k);
        for (int64_t j = 0; j < n; j++) own[j] *= core->column_scales.at[j];
        write_floats(call->y, own, to++ * n, n, call->type);
    }
}
