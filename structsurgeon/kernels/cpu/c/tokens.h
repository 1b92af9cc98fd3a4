/* Reading x and writing y, by the token and by the strip. Included once for each instruction set. */

/* to[j][i] = from[i][j], for a matrix of rows by columns. */
ROUTINE void transpose(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i += WIDTH)
        for (int64_t j = 0; j < columns; j += WIDTH) {
            if (i + WIDTH > rows || j + WIDTH > columns) {
                for (int64_t a = i; a < MIN(i + WIDTH, rows); a++)
                    for (int64_t b = j; b < MIN(j + WIDTH, columns); b++) to[b * to_stride + a] = from[a * stride + b];
                continue;
            }
            vec square[WIDTH], zipped[WIDTH];
            UNROLLED for (int v = 0; v < WIDTH; v++) square[v] = *(const vec *)(from + (i + v) * stride + j);
            UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
                UNROLLED for (int v = 0; v < WIDTH / 2; v++) {
                    zipped[2 * v] = SHUFFLE(square[v], square[v + WIDTH / 2], FIRST_HALVES);
                    zipped[2 * v + 1] = SHUFFLE(square[v], square[v + WIDTH / 2], SECOND_HALVES);
                }
                UNROLLED for (int v = 0; v < WIDTH; v++) square[v] = zipped[v];
            }
            UNROLLED for (int v = 0; v < WIDTH; v++) *(vec *)(to + (j + v) * to_stride + i) = square[v];
        }
}

/* A strip of x, or of another array of its shape. Lanes past the last token are zero. */
ROUTINE void read_strip(const Call *call, float *strip, const void *x, int64_t token) {
    int64_t n = call->inputs, count = MIN(STRIP, call->tokens - token);
    if (count < STRIP) memset(strip, 0, n * STRIP * sizeof(float));
    for (int64_t j = 0; j < n; j += GROUP) {
        float square[STRIP][GROUP];
        int64_t columns = MIN(GROUP, n - j);
        for (int64_t t = 0; t < count; t++) read_floats(square[t], x, (token + t) * n + j, columns, call->type);
        transpose(strip + j * STRIP, STRIP, square[0], GROUP, count, columns);
    }
}

/* Adds the bias to `out`, which holds outputs [first, last) of a token, and writes them to y. */
ROUTINE void write_token(const Call *call, float *out, int64_t token, int64_t first, int64_t last) {
    const float *bias = call->bias.at;
    for (int64_t i = first; bias && i < last; i++) out[i - first] += bias[i];
    write_floats(call->y, out, token * call->outputs + first, last - first, call->type);
}

/* The same for a strip. */
ROUTINE void write_strip(const Call *call, const float *out, int64_t token, int64_t first, int64_t last) {
    int64_t count = MIN(STRIP, call->tokens - token);
    for (int64_t i = first; i < last; i += ROW_BLOCK) {
        float square[STRIP][ROW_BLOCK];
        int64_t rows = MIN(ROW_BLOCK, last - i);
        transpose(square[0], ROW_BLOCK, out + (i - first) * STRIP, STRIP, rows, STRIP);
        for (int64_t t = 0; t < count; t++) write_token(call, square[t], token + t, i, i + rows);
    }
}
