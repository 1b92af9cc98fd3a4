/* Softmax attention in float32, KEYS keys at a time. Included once for each instruction set.
 *
 * A query that sees no key, as left padding does not, gives zeros. So does torch's. */

enum { QUERY_VECTORS = 3, ROWS = 4 }; /* The sums of a step of a matmul take ROWS * QUERY_VECTORS registers. */

#define LOWEST -0x1p127f /* stands for the largest score until there is one: -inf less -inf would be NaN */

INLINE int64_t first_key(const Head *head, int64_t query) {
    return head->window ? MAX(head->first + query + 1 - head->window, 0) : 0;
}

INLINE int64_t last_key(const Head *head, int64_t query) {
    return head->causal ? head->first + query + 1 : head->key_count;
}

/* ROWS rows from row j. Those past the last repeat it. */
INLINE void find_keys(const float **rows, const float *keys, int64_t j, int64_t count, int64_t size) {
    UNROLLED for (int i = 0; i < ROWS; i++) rows[i] = keys + MIN(j + i, count - 1) * size;
}

/* Asks for ROWS rows of the cache, from row j. */
INLINE void prefetch_rows(const Head *head, const void *rows, int64_t j) {
    prefetch_floats(&(Floats){rows, head->type}, j * head->size, (j + ROWS) * head->size);
}

/* The lanes hold channels. The time goes into reading the cache. */
ROUTINE void attend_alone(const Head *head, int64_t index, float *own) {
    int64_t size = head->size, vectors = size / WIDTH, end = last_key(head, index);
    vec *query = (vec *)(head->queries + index * head->stride), *result = memset(own, 0, size * sizeof(float));
    vec shares = {0};
    float largest = LOWEST, scores[KEYS], *spare = own + size;
    const float *rows[ROWS];
    for (int64_t start = first_key(head, index); start < end; start += KEYS) {
        int64_t count = MIN(KEYS, end - start);
        const float *keys = floats_at(head->keys, start * size, count * size, head->type, spare);
        for (int64_t j = 0; j < count; j += ROWS) {
            vec sums[ROWS] = {{0}};
            find_keys(rows, keys, j, count, size);
            prefetch_rows(head, head->values, start + j);
            for (int64_t v = 0; v < vectors; v++)
                UNROLLED for (int i = 0; i < ROWS; i++) sums[i] += query[v] * ((const vec *)rows[i])[v];
            UNROLLED for (int i = 0; i < ROWS; i++) scores[j + i] = total(sums[i]) * head->scale;
        }
        float before = largest;
        for (int64_t j = 0; j < ROUND_UP(count, WIDTH); j++) {
            if (j >= count || (head->mask && !head->mask[start + j])) scores[j] = -INFINITY;
            largest = MAX(scores[j], largest);
        }
        vec fading = exponential(lanes_of(before - largest));
        shares *= fading;
        for (int64_t v = 0; v < vectors; v++) result[v] *= fading;
        for (int64_t j = 0; j < count; j += WIDTH)
            shares += *(vec *)(scores + j) = exponential(*(vec *)(scores + j) - largest);
        const float *values = floats_at(head->values, start * size, count * size, head->type, spare);
        for (int64_t j = 0; j < count; j += ROWS) {
            find_keys(rows, values, j, count, size);
            if (start + KEYS + j < end) prefetch_rows(head, head->keys, start + KEYS + j);
            for (int64_t v = 0; v < vectors; v++) {
                vec sum = result[v];
                UNROLLED for (int i = 0; i < ROWS; i++) sum += scores[j + i] * ((const vec *)rows[i])[v];
                result[v] = sum;
            }
        }
    }
    float inverse = 1 / MAX(total(shares), 1); /* The largest score has the share 1. */
    for (int64_t v = 0; v < vectors; v++) query[v] = result[v] * inverse;
}

#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

/* out[i] = fading * out[i] + the sum over k of rows[i][k * step] * lanes[k]. With no `fading`, the sum alone. */
INLINE void multiply_lanes(
    vec *out, const vec *fading, const float **rows, int64_t step, const vec *lanes, int64_t count, const int vectors
) {
    vec sums[ROWS][QUERY_VECTORS];
    UNROLLED for (int i = 0; i < ROWS; i++) EACH_VECTOR {
        sums[i][v] = (vec){0};
        if (fading) sums[i][v] = fading[v] * out[i * vectors + v];
    }
    for (int64_t k = 0; k < count; k++, lanes += vectors) {
        vec each[QUERY_VECTORS];
        EACH_VECTOR {
            each[v] = lanes[v];
            KEEP(each[v]);
        }
        UNROLLED for (int i = 0; i < ROWS; i++) EACH_VECTOR sums[i][v] += rows[i][k * step] * each[v];
    }
    UNROLLED for (int i = 0; i < ROWS; i++) EACH_VECTOR out[i * vectors + v] = sums[i][v];
}

/* Sets the scores of a key to -inf in the lanes that do not see it. Lane 0 is query `first`. */
INLINE void hide(vec *scores, const Head *head, int64_t first, int64_t key, const int vectors) {
    int padding = head->mask && !head->mask[key];
    if (!padding && key >= first_key(head, first + vectors * WIDTH - 1) && key < last_key(head, first)) return;
    words lanes;
    for (int lane = 0; lane < WIDTH; lane++) lanes[lane] = lane;
    EACH_VECTOR {
        words behind = lanes + (int32_t)(head->first + first + v * WIDTH - key), hidden = (words){0} - padding;
        if (head->causal) hidden |= behind < 0;
        if (head->window) hidden |= behind >= (int32_t)head->window;
        scores[v] = either(hidden, lanes_of(-INFINITY), scores[v]);
    }
}

/* The lanes hold queries [first, last), so that the softmax needs no sum across lanes. */
INLINE void attend_together(const Head *head, int64_t first, int64_t last, float *own, const int vectors) {
    int64_t size = head->size, lanes = vectors * WIDTH, end = last_key(head, last - 1);
    vec *queries = memset(own, 0, 2 * size * lanes * sizeof(float)), *results = queries + size * vectors;
    vec *scores = results + size * vectors, largest[QUERY_VECTORS], shares[QUERY_VECTORS], fading[QUERY_VECTORS];
    float *spare = (float *)(scores + KEYS * vectors), *given = head->queries + first * head->stride;
    const float *rows[ROWS];
    transpose((float *)queries, lanes, given, head->stride, last - first, size);
    for (int64_t k = 0; k < size * vectors; k++) queries[k] *= head->scale;
    EACH_VECTOR largest[v] = lanes_of(LOWEST), shares[v] = (vec){0};
    for (int64_t start = first_key(head, first); start < end; start += KEYS) {
        int64_t count = MIN(KEYS, end - start);
        const float *keys = floats_at(head->keys, start * size, count * size, head->type, spare);
        for (int64_t j = 0; j < count; j += ROWS) {
            find_keys(rows, keys, j, count, size);
            multiply_lanes(scores + j * vectors, NULL, rows, 1, queries, size, vectors);
        }
        EACH_VECTOR fading[v] = largest[v];
        for (int64_t j = 0; j < count; j++) {
            vec *score = scores + j * vectors;
            hide(score, head, first, start + j, vectors);
            EACH_VECTOR largest[v] = either(score[v] > largest[v], score[v], largest[v]);
        }
        EACH_VECTOR shares[v] *= fading[v] = exponential(fading[v] - largest[v]);
        for (vec *score = scores; score < scores + count * vectors; score += vectors)
            EACH_VECTOR shares[v] += score[v] = exponential(score[v] - largest[v]);
        const float *values = floats_at(head->values, start * size, count * size, head->type, spare);
        for (int64_t j = 0; j < size; j += ROWS) {
            find_keys(rows, values, j, size, 1);
            multiply_lanes(results + j * vectors, fading, rows, size, scores, count, vectors);
        }
    }
    EACH_VECTOR shares[v] = 1 / either(shares[v] < 1, lanes_of(1), shares[v]);
    for (int64_t j = 0; j < size; j++) EACH_VECTOR results[j * vectors + v] *= shares[v];
    transpose(given, head->stride, (float *)results, lanes, size, last - first);
}

/* Queries [first, last). `own` has `attention_floats`. */
ROUTINE void attend(const Head *head, int64_t first, int64_t last, float *own) {
    for (int64_t count; first < last; first += count) {
        count = last - first <= FEW_QUERIES ? 1 : MIN(last - first, QUERY_VECTORS * WIDTH);
        if (count == 1) attend_alone(head, first, own);
        else if (count <= WIDTH) attend_together(head, first, first + count, own, 1);
        else if (count <= 2 * WIDTH) attend_together(head, first, first + count, own, 2);
        else attend_together(head, first, first + count, own, 3);
    }
}
