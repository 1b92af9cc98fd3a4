/* The mixers, and the ways into and out of a tile. Included once for each instruction set. */

INLINE void copy(float *to, const float *from, const int lanes) {
    if (lanes == 1) *to = *from;
    for (int v = 0; v < lanes / WIDTH; v++) ((vec *)to)[v] = ((const vec *)from)[v];
}

/* to = scale * (to + c * from), across the lanes. */
INLINE void step(float *to, const float *from, float c, float scale, const int lanes) {
    if (lanes == 1) *to = scale * (*to + c * *from);
    for (int v = 0; v < lanes / WIDTH; v++) ((vec *)to)[v] = scale * (((vec *)to)[v] + c * ((const vec *)from)[v]);
}

/* The reciprocals of the pivots in Thomas's algorithm, as [width][depth]: the factors' slow divisions overlap. */
INLINE void derive_pivots(const Mixer *mixer, int64_t width) {
    int64_t depth = mixer->depth;
    for (int64_t k = 0; k < depth; k++) mixer->derived[k] = 1;
    for (int64_t i = 1; i < width; i++)
        for (int64_t k = 0; k < depth; k++) {
            float c = mixer->coefficients[k * (width - 1) + i - 1];
            mixer->derived[i * depth + k] = 1 / (1 - c * c * mixer->derived[(i - 1) * depth + k]);
        }
}

/* B + A for even columns and B - A for odd ones, where A = sin(theta) and B = cos(theta) exp(h), then the number
 * of taps that matter. With c + is = exp(i theta) and u + iv = exp(h + i theta), each series follows from f' = g' f. */
INLINE void derive_taps(const float *given, float *taps) {
    double theta = MAX(1, fabs(given[0]) + fabs(given[1])), h = MAX(1, fabs(given[2]) + fabs(given[3]));
    double t1 = given[0] / theta, t3 = 3 * given[1] / theta, h1 = given[2] / h, h3 = 3 * given[3] / h;
    double c[TAPS + 2] = {0, 0, 1}, s[TAPS + 2] = {0}, u[TAPS + 2] = {0, 0, 1}, v[TAPS + 2] = {0};
    taps[0] = taps[TAPS] = taps[2 * TAPS] = 1;
    for (int degree = 1, n = 3; degree < TAPS; degree++, n++) {
        s[n] = (t1 * c[n - 1] + t3 * c[n - 3]) / degree;
        c[n] = -(t1 * s[n - 1] + t3 * s[n - 3]) / degree;
        u[n] = (h1 * u[n - 1] + h3 * u[n - 3] - t1 * v[n - 1] - t3 * v[n - 3]) / degree;
        v[n] = (h1 * v[n - 1] + h3 * v[n - 3] + t1 * u[n - 1] + t3 * u[n - 3]) / degree;
        int negligible = fabs(u[n]) + fabs(s[n]) < 1e-9;
        taps[degree] = negligible ? 0 : u[n] + s[n];
        taps[TAPS + degree] = negligible ? 0 : u[n] - s[n];
        if (!negligible) taps[2 * TAPS] = degree + 1;
    }
}

TARGET static void derive(const Mixer *mixer, int64_t width) {
    if (mixer->kind == SOLVE) derive_pivots(mixer, width);
    for (int64_t k = 0; mixer->kind >= LOWER_SERIES && k < mixer->depth; k++)
        derive_taps(mixer->coefficients + 4 * k, mixer->derived + k * (2 * TAPS + 1));
}

/* The diagonal is 1, and each channel is done before those that it reads. */
INLINE void mix_series(const float *taps, const int upper, float *x, int64_t width, const int lanes) {
    for (int64_t left = width - 1, length = taps[2 * TAPS]; left > 0; left--) {
        int64_t i = upper ? width - 1 - left : left;
        float sum[STRIP];
        copy(sum, x + i * lanes, lanes);
        for (int64_t lag = MIN(left, length - 1); lag > 0; lag--) {
            int64_t j = upper ? i + lag : i - lag;
            step(sum, x + j * lanes, taps[((upper ? i : j) & 1) * TAPS + lag], 1, lanes);
        }
        copy(x + i * lanes, sum, lanes);
    }
}

/* Factors [first, last), in place, on one token or on a strip. */
INLINE void mix(const Mixer *mixer, int64_t first, int64_t last, float *x, int64_t width, const int lanes) {
    for (int64_t k = first, depth = mixer->depth; k < last; k++) {
        if (mixer->kind >= LOWER_SERIES) {
            const float *taps = mixer->derived + k * (2 * TAPS + 1);
            if (mixer->kind == UPPER_SERIES) mix_series(taps, 1, x, width, lanes);
            else mix_series(taps, 0, x, width, lanes);
            continue;
        }
        const uint16_t *order = mixer->order + k * width;
        const float *c = mixer->coefficients + k * (width - 1);
        float held[STRIP], next[STRIP], *at = x + order[0] * lanes; /* The neighbour stays in registers. */
        copy(held, at, lanes);
        if (mixer->kind == PRODUCT) {
#pragma GCC unroll 4
            for (int64_t i = 1; i < width; i++) {
                float *ahead = x + order[i] * lanes;
                copy(next, ahead, lanes);
                step(held, next, c[i - 1], 1, lanes);
                copy(at, held, lanes);
                copy(held, next, lanes);
                at = ahead;
            }
            continue;
        }
        const float *pivots = mixer->derived + k;
        for (int64_t i = 1; i < width; i++) {
            copy(next, at = x + order[i] * lanes, lanes);
            step(next, held, c[i - 1], pivots[i * depth], lanes);
            copy(at, next, lanes);
            copy(held, next, lanes);
        }
        for (int64_t i = width - 2; i >= 0; i--) {
            copy(next, at = x + order[i] * lanes, lanes);
            step(next, held, c[i] * pivots[i * depth], 1, lanes);
            copy(at, next, lanes);
            copy(held, next, lanes);
        }
    }
}

/* to[j][i] = from[i][j], for a matrix of rows by columns. */
INLINE void transpose(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t rows, int64_t columns) {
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

/* `count` tokens of `width` channels as a strip, in which the other lanes are zero. */
INLINE void read_strip(float *strip, const float *tokens, int64_t count, int64_t width) {
    if (count < STRIP) memset(strip, 0, width * STRIP * sizeof(float));
    transpose(strip, STRIP, tokens, width, count, width);
}

TARGET static void enter(const Tile *tile, int part, float *own) {
    const Call *call = tile->call;
    int64_t n = call->inputs, lanes = tile->lanes, depth = call->in_mixer.depth;
    if (lanes <= FEW_TOKENS) {
        float *x = memset(tile->in + part * ROUND_UP(n, STRIP), 0, ROUND_UP(n, STRIP) * sizeof(float));
        if (tile->first_token + part >= call->tokens) return;
        memcpy(x, call->x + (tile->first_token + part) * n, n * sizeof(float));
        mix(&call->in_mixer, 0, depth, x, n, 1);
        return;
    }
    int64_t token = MIN(tile->first_token + part * STRIP, call->tokens);
    read_strip(own, call->x + token * n, MIN(STRIP, call->tokens - token), n);
    mix(&call->in_mixer, 0, depth, own, n, STRIP);
    for (int64_t j = 0; j < n; j++) copy(tile->in + j * lanes + part * STRIP, own + j * STRIP, STRIP);
}

TARGET static void leave(const Tile *tile, int part, float *own) {
    const Call *call = tile->call;
    int64_t m = call->outputs, lanes = tile->lanes, depth = call->out_mixer.depth;
    int64_t token = tile->first_token + (lanes <= FEW_TOKENS ? part : part * STRIP);
    if (token >= call->tokens) return;
    float *out = call->mask ? tile->out : tile->in, *y = call->y + token * m;
    if (lanes <= FEW_TOKENS) {
        out += part * ROUND_UP(m, STRIP);
        mix(&call->out_mixer, 0, depth, out, m, 1);
        for (int64_t i = 0; i < m; i++) y[i] = out[i] + (call->bias ? call->bias[i] : 0);
        return;
    }
    for (int64_t i = 0; i < m; i++) copy(own + i * STRIP, out + i * lanes + part * STRIP, STRIP);
    mix(&call->out_mixer, 0, depth, own, m, STRIP);
    for (int64_t i = 0; call->bias && i < m; i++)
        for (int v = 0; v < STRIP / WIDTH; v++) ((vec *)(own + i * STRIP))[v] += call->bias[i];
    transpose(y, m, own, STRIP, m, MIN(STRIP, call->tokens - token));
}

INLINE vec times(const float *a, const float *b) {
    vec sum = *(const vec *)a * *(const vec *)b;
    for (int v = 1; v < STRIP / WIDTH; v++) sum += ((const vec *)a)[v] * ((const vec *)b)[v];
    return sum;
}

/* The backward pass of a product or a solve, for one strip. The input of every factor is computed again, so that
 * training keeps nothing but x. Replaces the strip's tokens of y, the gradient at the output, with the gradient at
 * the input, and adds the coefficients' gradients to `sums`. `own` holds depth + 2 strips. */
TARGET static void differentiate(const Call *call, int64_t token, float *own, float *sums) {
    const Mixer *mixer = &call->in_mixer;
    int64_t n = call->inputs, level = n * STRIP, count = MIN(STRIP, call->tokens - token), solve = mixer->kind == SOLVE;
    float *g = own, *inputs = own + level;
    read_strip(inputs, call->x + token * n, count, n);
    read_strip(g, call->y + token * n, count, n);
    for (int64_t k = 0; k < mixer->depth; k++) {
        memcpy(inputs + (k + 1) * level, inputs + k * level, level * sizeof(float));
        mix(mixer, k, k + 1, inputs + (k + 1) * level, n, STRIP);
    }
    for (int64_t k = mixer->depth - 1; k >= 0; k--) {
        const uint16_t *order = mixer->order + k * n;
        const float *c = mixer->coefficients + k * (n - 1);
        const float *z = inputs + (k + solve) * level; /* a product's input, or a solve's output */
        if (solve) mix(mixer, k, k + 1, g, n, STRIP);  /* it is its own transpose */
        for (int64_t i = n - 2; i >= 0; i--) {
            int64_t here = order[i] * STRIP, next = order[i + 1] * STRIP;
            vec sum = times(g + here, z + next);
            if (solve) sum += times(g + next, z + here);
            else step(g + next, g + here, c[i], 1, STRIP);
            sums[k * (n - 1) + i] += total(sum);
        }
    }
    transpose(call->y + token * n, n, g, STRIP, n, count);
}

TARGET static int in_range(const Mixer *mixer, int64_t width) {
    int64_t count = mixer->kind <= SOLVE ? mixer->depth * width : 0;
    uint16_t last = MIN(width - 1, UINT16_MAX), beyond = 0;
    for (int64_t i = 0; i < count; i++) beyond |= mixer->order[i] > last; /* gcc would not vectorise a maximum. */
    return !beyond;
}
