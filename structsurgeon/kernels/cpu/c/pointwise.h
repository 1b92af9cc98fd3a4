/* What lies between a block's matmuls, but for attention. Included once for each instruction set. */

INLINE vec lanes_of(float value) { return value - (vec){0}; }

INLINE vec either(words chosen, vec a, vec b) { return (vec)((chosen & (words)a) | (~chosen & (words)b)); }

/* For x up to 0. It is 2^n e^r, with r so small that seven terms of its series are exact to float32. */
INLINE vec exponential(vec x) {
    vec n = x * 1.44269504f + 0x1.8p23f;
    vec power = (vec)((unsigned_words)n + 127 << 23);
    n -= 0x1.8p23f;
    vec r = x - n * 0.693145752f - n * 1.42860677e-6f;
    vec series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return (vec)((words)(series * power) & ~(x < -87));
}

INLINE vec below_zero(vec x) { return (vec)((words)x | INT32_MIN); }

INLINE vec sigmoid(vec x) {
    vec small = exponential(below_zero(x));
    return either(x < 0, small, lanes_of(1)) / (1 + small);
}

/* The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun: within 1e-7. */
INLINE vec normal_share(vec x) {
    vec t = 1 / (1 - 0.3275911f * ROOT_HALF * below_zero(x));
    vec sum = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec tail = 0.5f * sum * exponential(-0.5f * x * x);
    return either(x < 0, tail, 1 - tail);
}

/* up = activation(gate) * up or, with no gate, activation(up). */
ROUTINE void activate(float *up, const float *gate, int64_t count, int64_t kind) {
    for (int64_t j = 0; j < count; j += WIDTH) {
        vec x = *(const vec *)((gate ? gate : up) + j);
        if (kind == SILU) x *= sigmoid(x);
        else if (kind == GELU_TANH) x *= sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
        else if (kind == GELU) x *= normal_share(x);
        else x = (vec)((words)x & ~(x < 0));
        if (gate) x *= *(vec *)(up + j);
        *(vec *)(up + j) = x;
    }
}

/* `count` numbers as float32: where they are, or in `spare`. */
INLINE const float *floats_at(const void *at, int64_t first, int64_t count, int64_t type, float *spare) {
    if (type == FLOAT32) return (const float *)at + first;
    read_floats(spare, at, first, count, type);
    return spare;
}

/* `rows` rows of `n`. `to` may be `from`. */
ROUTINE void normalize(const Norm *norm, float *to, const float *from, int64_t rows, int64_t n, float *own) {
    const vec *weight = (const vec *)floats_at(norm->weight.at, 0, n, norm->weight.type, own);
    const vec *bias = norm->bias.at ? (const vec *)floats_at(norm->bias.at, 0, n, norm->bias.type, own + n) : NULL;
    float offset = norm->offset;
    for (int64_t row = 0, vectors = n / WIDTH; row < rows; row++) {
        const vec *x = (const vec *)(from + row * n);
        vec sum = {0}, squares = {0}, *y = (vec *)(to + row * n);
        for (int64_t v = 0; norm->centred && v < vectors; v++) sum += x[v];
        float mean = total(sum) / n;
        for (int64_t v = 0; v < vectors; v++) squares += (x[v] - mean) * (x[v] - mean);
        float scale = 1 / sqrtf(total(squares) / n + (float)norm->epsilon);
        for (int64_t v = 0; v < vectors; v++) y[v] = (x[v] - mean) * scale * (weight[v] + offset);
        for (int64_t v = 0; bias && v < vectors; v++) y[v] += bias[v];
    }
}

ROUTINE void add_floats(float *restrict to, const float *restrict from, int64_t count) {
    for (int64_t j = 0; j < count; j++) to[j] += from[j];
}

/* RoPE, which turns channel j of each head together with channel j + size / 2. */
ROUTINE void rotate(float *x, int64_t heads, int64_t size, const float *restrict cosines, const float *restrict sines) {
    for (int64_t half = size / 2; heads--; x += size) {
        float *restrict first = x, *restrict second = x + half;
        for (int64_t j = 0; j < half; j++) {
            float a = first[j], b = second[j];
            first[j] = a * cosines[j] - b * sines[j], second[j] = b * cosines[half + j] + a * sines[half + j];
        }
    }
}
