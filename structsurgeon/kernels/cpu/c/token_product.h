/* The grouped core's matmul with a few tokens, along its rows. Included once for each instruction set. */

enum { MOST_AT_ONCE = 4 }; /* tokens that share one unpacking */

ROUTINE void enter_token(const Call *call, Token *token, int64_t index, float *own) {
    int64_t n = call->inputs;
    read_floats(token->x, call->x, index * n, n, call->type);
    mix_token(&call->in_mixer, token->x, n);
    for (int64_t j = 0; j < n; j++) token->x[j] *= call->low_bit.column_scales.at[j];
    for (int64_t j = n; j < ROUND_UP(n, GROUP); j++) token->x[j] = 0;
    if (call->rounded) round_token(token, DIVIDE_UP(n, GROUP), (int32_t *)own);
}

/* The lanes add up to the product of a group's codes with those of `x`. */
INLINE vec group_product(Planes planes, const int8_t *x, const int width) {
    const int run = MIN(run_length(width), GROUP_VECTORS);
    words sum = {0};
    UNROLLED for (int first = 0; first < GROUP_VECTORS; first += run) {
        partials partial = {0};
        UNROLLED for (int v = first; v < first + run; v++)
            partial = add_products(partial, operand(planes, v, width), ((const words *)x)[v], width);
        sum += settled(partial);
    }
    return as_floats(sum);
}

/* Row `i` times `count` quantized tokens. Its `scales` can be read to the end of a vector. `factors` takes the row's
 * scales times each token's. */
INLINE void rounded_row(
    const Token *tokens, int64_t i, const uint8_t *row, const uint8_t *scales, uint64_t line, float *factors,
    const int count, const int width
) {
    const int turns = count == 1 ? 2 : 1; /* A lone sum would wait for its own multiply-add. */
    uint64_t whole = line / 8, groups = DIVIDE_UP(line, 8), stride = ROUND_UP(groups, WIDTH), g;
    vec sums[2][MOST_AT_ONCE];
    UNROLLED for (int t = 0; t < count; t++) sums[0][t] = sums[1][t] = (vec){0};
    for (g = 0; g < groups; g += WIDTH) {
        vec steps = (vec)STEP_BITS(widened(scales + g));
        UNROLLED for (int t = 0; t < count; t++) {
            *(vec *)(factors + t * stride + g) = steps * *(const vec *)(tokens[t].steps + g);
            sums[0][t] += steps * *(const vec *)(tokens[t].sums + g);
        }
    }
    UNROLLED for (int t = 0; t < count; t++) sums[0][t] *= -operand_centre(width);
    for (g = 0; g + turns <= whole; g += turns)
        UNROLLED for (int turn = 0; turn < turns; turn++) {
            Planes planes = whole_group(row, line, g + turn, width);
            if (!turn || width > 4) __builtin_prefetch(row + 8 * width * (g + turn) + READ_AHEAD);
            UNROLLED for (int t = 0; t < count; t++)
                sums[turn][t] += group_product(planes, tokens[t].codes + (g + turn) * GROUP, width) *
                                 factors[t * stride + g + turn];
        }
    uint8_t spare[GROUP];
    for (; g < groups; g++) {
        Planes planes = any_group(row, line, g, spare, width);
        __builtin_prefetch(row + 8 * width * g + READ_AHEAD);
        UNROLLED for (int t = 0; t < count; t++)
            sums[0][t] += group_product(planes, tokens[t].codes + g * GROUP, width) * factors[t * stride + g];
    }
    UNROLLED for (int t = 0; t < count; t++) {
        vec fine = {0};
        for (int64_t k = 0; k < tokens[t].refined_count; k++) {
            Planes planes = any_group(row, line, g = tokens[t].refined[k], spare, width);
            fine += group_product(planes, tokens[t].fine_codes + g * GROUP, width) * factors[t * stride + g];
        }
        if (turns == 2) sums[0][t] += sums[1][t];
        tokens[t].out[i] = total(sums[0][t] + fine * FINER);
    }
}

INLINE void rounded_rows(const Call *call, const Token *tokens, const Rows *rows, float *own, const int count) {
    const uint8_t *row = rows->codes, *widths = call->low_bit.widths;
    int64_t line = DIVIDE_UP(call->inputs, 8), groups = DIVIDE_UP(line, 8);
    const uint8_t *scales = call->low_bit.scales + rows->first * groups;
    const uint8_t *end = call->low_bit.scales + call->outputs * groups;
    for (int64_t i = rows->first; i < rows->last; row += widths[i++] * line, scales += groups) {
        const uint8_t *readable = scales;
        if (__builtin_expect(end - scales < groups + WIDTH, 0))
            readable = memcpy(own + MOST_AT_ONCE * ROUND_UP(groups, WIDTH), scales, groups);
        __builtin_prefetch(scales + READ_AHEAD / 8);
        WITH_CONSTANT(bits, widths[i], rounded_row(tokens, i, row, readable, line, own, count, bits))
    }
}

/* Each row is decoded once, and meets the tokens in float. */
INLINE void float_rows(const Call *call, const Token *tokens, const Rows *rows, float *own) {
    const uint8_t *row = rows->codes;
    int64_t line = DIVIDE_UP(call->inputs, 8), groups = DIVIDE_UP(line, 8);
    for (int64_t i = rows->first; i < rows->last; row += call->low_bit.widths[i++] * line) {
        decode_groups(call, own, i, row, 0, groups);
        for (int64_t t = 0; t < call->tokens; t++) {
            const vec *weights = (const vec *)own, *x = (const vec *)tokens[t].x;
            vec sums[4] = {{0}};
            for (int64_t v = 0; v < groups * GROUP / WIDTH; v += 4)
                UNROLLED for (int k = 0; k < 4; k++) sums[k] += weights[v + k] * x[v + k];
            tokens[t].out[i] = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
        }
    }
}

INLINE void add_outliers(const Call *call, const Token *token, const Rows *rows) {
    const Floats values = call->low_bit.values;
    const int32_t *positions = call->low_bit.positions;
    const uint64_t n = call->inputs, inverse = DIVIDE_UP(1ull << 63, n); /* It divides 31 bits exactly. */
    for (int64_t k = rows->first_outlier; k < rows->last_outlier; k++) {
        uint64_t i = (unsigned __int128)inverse * (2u * positions[k]) >> 64;
        token->out[i] += float_at(&values, k) * token->x[positions[k] - i * n];
    }
}

ROUTINE void token_product(const Call *call, const Token *tokens, const Rows *rows, float *own) {
    int64_t count = call->tokens;
    prefetch(rows->codes, READ_AHEAD);
    prefetch_floats(&call->low_bit.values, rows->first_outlier, rows->last_outlier);
    if (call->rounded) {
        for (int64_t t = 0; t + 4 <= count; t += 4) rounded_rows(call, tokens + t, rows, own, 4);
        if (count & 2) rounded_rows(call, tokens + (count & ~3), rows, own, 2);
        if (count & 1) rounded_rows(call, tokens + count - 1, rows, own, 1);
    } else float_rows(call, tokens, rows, own);
    for (int64_t t = 0; t < count; t++) {
        add_outliers(call, tokens + t, rows);
        if (!call->out_mixer.depth) write_token(call, tokens[t].out + rows->first, t, rows->first, rows->last);
    }
}
