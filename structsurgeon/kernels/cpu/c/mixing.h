/* The mixers, and their backward pass. Included once for each instruction set. */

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
            float c = mixer->coefficients.at[k * (width - 1) + i - 1];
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

ROUTINE void derive(const Mixer *mixer, int64_t width) {
    if (mixer->kind == SOLVE) derive_pivots(mixer, width);
    for (int64_t k = 0; mixer->kind >= LOWER_SERIES && k < mixer->depth; k++)
        derive_taps(mixer->coefficients.at + 4 * k, mixer->derived + k * (2 * TAPS + 1));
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
        const float *c = mixer->coefficients.at + k * (width - 1);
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

ROUTINE void mix_token(const Mixer *mixer, float *x, int64_t width) { mix(mixer, 0, mixer->depth, x, width, 1); }
ROUTINE void mix_strip(const Mixer *mixer, float *x, int64_t width) { mix(mixer, 0, mixer->depth, x, width, STRIP); }

ROUTINE void leave_token(const Call *call, float *out, int64_t index) {
    mix_token(&call->out_mixer, out, call->outputs);
    write_token(call, out, index, 0, call->outputs);
}

ROUTINE void leave_strip(const Call *call, float *out, int64_t first_token) {
    mix_strip(&call->out_mixer, out, call->outputs);
    write_strip(call, out, first_token, 0, call->outputs);
}

INLINE vec times(const float *a, const float *b) {
    vec sum = *(const vec *)a * *(const vec *)b;
    for (int v = 1; v < STRIP / WIDTH; v++) sum += ((const vec *)a)[v] * ((const vec *)b)[v];
    return sum;
}

/* The backward pass of a product or a solve, for one strip. The input of every factor is computed again, so that
 * training keeps nothing but x. Replaces the strip's tokens of y, the gradient at the output, with the gradient at
 * the input, and adds the coefficients' gradients to `sums`. `own` holds depth + 2 strips. */
ROUTINE void differentiate(const Call *call, int64_t token, float *own, float *sums) {
    const Mixer *mixer = &call->in_mixer;
    int64_t n = call->inputs, level = n * STRIP, solve = mixer->kind == SOLVE;
    float *g = own, *inputs = own + level;
    read_strip(call, inputs, call->x, token);
    read_strip(call, g, call->y, token);
    for (int64_t k = 0; k < mixer->depth; k++) {
        memcpy(inputs + (k + 1) * level, inputs + k * level, level * sizeof(float));
        mix(mixer, k, k + 1, inputs + (k + 1) * level, n, STRIP);
    }
    for (int64_t k = mixer->depth - 1; k >= 0; k--) {
        const uint16_t *order = mixer->order + k * n;
        const float *c = mixer->coefficients.at + k * (n - 1);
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
    write_strip(call, g, token, 0, n);
}

ROUTINE int in_range(const Mixer *mixer, int64_t width) {
    int64_t count = mixer->kind <= SOLVE ? mixer->depth * width : 0;
    uint16_t last = MIN(width - 1, UINT16_MAX), beyond = 0;
    for (int64_t i = 0; i < count; i++) beyond |= mixer->order[i] > last; /* gcc would not vectorise a maximum. */
    return !beyond;
}
