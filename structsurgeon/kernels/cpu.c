/* y = out_paths(core(in_paths(x))) + bias in float32. reference.py defines each step in plain torch.
 *
 * Tokens are worked on in tiles laid out as [channel][lane], one token to a lane. A mixer's step and a kept
 * weight are then both one multiply-add across the lanes, and no weight is ever unpacked. A lone token has
 * no lanes to fill, so its product runs along the rows of the mask instead.
 *
 * The tile routines are written once, inlined for each lane count, and compiled for each instruction set.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma,bmi,popcnt")))
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { OK, BAD_MASK, BAD_ORDER, NO_MEMORY };
enum { MAX_LANES = 64, ROW_BLOCK = 96, FEW_TOKENS = 4, GRADIENT_LANES = 16 };

typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));

typedef struct {
    int64_t depth, solve;
    const uint16_t *order;     /* [depth][width] */
    const float *coefficients; /* [depth][width - 1] */
} Paths;

typedef struct {
    int64_t tokens, inputs, outputs, kept, threads, portable;
    const float *x, *values, *bias;
    const uint8_t *mask; /* [outputs][ceil(inputs / 8)], or NULL to run in_paths alone */
    float *y;
    Paths in_paths, out_paths;
} Call;

typedef struct {
    const Call *call;
    int lanes;
    int64_t first_token;
    const int64_t *starts; /* where each row begins in values */
    float *in, *out, *pivots;
} Tile;

/* Up to 64 bits of a mask row, from byte `at`. */
INLINE uint64_t mask_word(const uint8_t *row, int64_t at, int64_t row_bytes) {
    uint64_t word = 0;
    if (at + 8 <= row_bytes) memcpy(&word, row + at, 8);
    else for (int64_t b = at; b < row_bytes; b++) word |= (uint64_t)row[b] << 8 * (b - at);
    return word;
}

/* to = scale * (to + c * from), across the lanes. */
INLINE void step(float *to, const float *from, float c, float scale, const int lanes) {
    if (lanes == 1) *to = scale * (*to + c * *from);
    for (int v = 0; v < lanes / 8; v++) ((vec *)to)[v] = scale * (((vec *)to)[v] + c * ((const vec *)from)[v]);
}

/* Across GRADIENT_LANES lanes. */
INLINE float dot(const float *a, const float *b) {
    vec v = ((const vec *)a)[0] * ((const vec *)b)[0] + ((const vec *)a)[1] * ((const vec *)b)[1];
    return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7]));
}

/* Factors [first, last), in place. */
INLINE void mix(const Paths *paths, int64_t first, int64_t last, float *x, float *pivots, int64_t width, const int lanes) {
    for (int64_t k = first; k < last; k++) {
        const uint16_t *order = paths->order + k * width;
        const float *c = paths->coefficients + k * (width - 1);
#define AT(i) (x + order[i] * lanes)
        if (!paths->solve) {
            for (int64_t i = 0; i < width - 1; i++) step(AT(i), AT(i + 1), c[i], 1, lanes);
            continue;
        }
        pivots[0] = 1; /* Thomas's algorithm; the reciprocals of the pivots are kept */
        for (int64_t i = 1; i < width; i++) {
            pivots[i] = 1 / (1 - c[i - 1] * c[i - 1] * pivots[i - 1]);
            step(AT(i), AT(i - 1), c[i - 1], pivots[i], lanes);
        }
        for (int64_t i = width - 2; i >= 0; i--) step(AT(i), AT(i + 1), c[i] * pivots[i], 1, lanes);
#undef AT
    }
}

INLINE void read_tile(const Tile *tile, const float *tokens, float *to, const int lanes) {
    int64_t n = tile->call->inputs, count = MIN(lanes, tile->call->tokens - tile->first_token);
    tokens += tile->first_token * n;
    if (count < lanes) memset(to, 0, n * lanes * sizeof(float));
    for (int64_t base = 0; base < n; base += 16)
        for (int64_t t = 0; t < count; t++)
            for (int64_t j = base; j < MIN(base + 16, n); j++) to[j * lanes + t] = tokens[t * n + j];
}

INLINE void write_tile(const Tile *tile, const float *from, const int lanes) {
    const Call *call = tile->call;
    int64_t m = call->outputs, count = MIN(lanes, call->tokens - tile->first_token);
    float *y = call->y + tile->first_token * m;
    for (int64_t base = 0; base < m; base += 16)
        for (int64_t t = 0; t < count; t++)
            for (int64_t i = base; i < MIN(base + 16, m); i++)
                y[t * m + i] = from[i * lanes + t] + (call->bias ? call->bias[i] : 0);
}

INLINE void enter(const Tile *tile, const int lanes) {
    const Call *call = tile->call;
    read_tile(tile, call->x, tile->in, lanes);
    mix(&call->in_paths, 0, call->in_paths.depth, tile->in, tile->pivots, call->inputs, lanes);
}

INLINE void leave(const Tile *tile, const int lanes) {
    const Call *call = tile->call;
    float *out = call->mask ? tile->out : tile->in;
    mix(&call->out_paths, 0, call->out_paths.depth, out, tile->pivots, call->outputs, lanes);
    write_tile(tile, out, lanes);
}

/* The backward pass of in_paths for one tile. The input of every factor is computed again, into tile->in, so
 * that training keeps nothing but x. Replaces the tile's tokens of y, the gradient at the output, with the
 * gradient at the input, and adds the coefficients' gradients to `sums`. */
INLINE void differentiate(const Tile *tile, float *sums) {
    enum { LANES = GRADIENT_LANES };
    const Call *call = tile->call;
    const Paths *paths = &call->in_paths;
    int64_t n = call->inputs, level = n * LANES;
    float *g = tile->out;
    read_tile(tile, call->x, tile->in, LANES);
    read_tile(tile, call->y, g, LANES);
    for (int64_t k = 0; k < paths->depth; k++) {
        memcpy(tile->in + (k + 1) * level, tile->in + k * level, level * sizeof(float));
        mix(paths, k, k + 1, tile->in + (k + 1) * level, tile->pivots, n, LANES);
    }
    for (int64_t k = paths->depth - 1; k >= 0; k--) {
        const uint16_t *order = paths->order + k * n;
        const float *c = paths->coefficients + k * (n - 1);
        const float *z = tile->in + (k + paths->solve) * level; /* a product's input, or a solve's output */
        if (paths->solve) mix(paths, k, k + 1, g, tile->pivots, n, LANES); /* it is its own transpose */
        for (int64_t i = n - 2; i >= 0; i--) {
            int64_t here = order[i] * LANES, next = order[i + 1] * LANES;
            float sum = dot(g + here, z + next);
            if (paths->solve) sum += dot(g + next, z + here);
            else step(g + next, g + here, c[i], 1, LANES);
            sums[k * (n - 1) + i] += sum;
        }
    }
    write_tile(tile, g, LANES);
}

/* Rows [first, last) of the core, in panels of 64 columns so that the inputs stay in the first-level cache. */
INLINE void product(const Tile *tile, int64_t first, int64_t last, const int lanes) {
    const Call *call = tile->call;
    int64_t row_bytes = (call->inputs + 7) / 8;
    const float *cursors[ROW_BLOCK];
    for (int64_t i = first; i < last; i++) cursors[i - first] = call->values + tile->starts[i];
    memset(tile->out + first * lanes, 0, (last - first) * lanes * sizeof(float));
    for (int64_t at = 0; at < row_bytes; at += 8) {
        const float *panel = tile->in + at * 8 * lanes;
        for (int64_t i = first; i < last; i++) {
            uint64_t word = mask_word(call->mask + i * row_bytes, at, row_bytes);
            const float *value = cursors[i - first];
            float *out = tile->out + i * lanes;
            if (lanes == 1) {
                float sum = *out;
                for (; word; word &= word - 1) sum += *value++ * panel[__builtin_ctzll(word)];
                *out = sum;
            } else {
                vec sums[MAX_LANES / 8];
                __builtin_prefetch(value + 48, 0, 2);
                __builtin_prefetch(value + 64, 0, 2);
                for (int v = 0; v < lanes / 8; v++) sums[v] = ((vec *)out)[v];
                for (; word; word &= word - 1) {
                    const vec *column = (const vec *)(panel + (uint64_t)__builtin_ctzll(word) * lanes);
                    float weight = *value++;
                    for (int v = 0; v < lanes / 8; v++) sums[v] += weight * column[v];
                }
                for (int v = 0; v < lanes / 8; v++) ((vec *)out)[v] = sums[v];
            }
            cursors[i - first] = value;
        }
    }
}

/* Counts the kept values of rows [first, last); -1 marks a row with a bit set past its last column. */
INLINE void count_rows(const Call *call, int64_t *counts, int64_t first, int64_t last) {
    int64_t row_bytes = (call->inputs + 7) / 8, spare = call->inputs % 8;
    for (int64_t i = first; i < last; i++) {
        const uint8_t *row = call->mask + i * row_bytes;
        int64_t count = 0;
        for (int64_t at = 0; at < row_bytes; at += 8) count += __builtin_popcountll(mask_word(row, at, row_bytes));
        counts[i] = spare && row[row_bytes - 1] >> spare ? -1 : count;
    }
}

INLINE int in_range(const Paths *paths, int64_t width) {
    uint16_t largest = 0;
    for (int64_t i = 0; i < paths->depth * width; i++) largest = paths->order[i] > largest ? paths->order[i] : largest;
    return largest < width;
}

typedef struct {
    void (*enter)(const Tile *);
    void (*product)(const Tile *, int64_t, int64_t);
    void (*leave)(const Tile *);
    void (*differentiate)(const Tile *, float *);
    void (*count_rows)(const Call *, int64_t *, int64_t, int64_t);
    int (*in_range)(const Paths *, int64_t);
} Routines;

#define BY_LANES(routine, ...)                          \
    switch (tile->lanes) {                              \
        case 1: routine(__VA_ARGS__, 1); break;         \
        case 16: routine(__VA_ARGS__, 16); break;       \
        case 32: routine(__VA_ARGS__, 32); break;       \
        default: routine(__VA_ARGS__, MAX_LANES);       \
    }

#define COMPILE(name, target)                                                                                     \
    target static void name##_enter(const Tile *tile) { BY_LANES(enter, tile) }                                   \
    target static void name##_leave(const Tile *tile) { BY_LANES(leave, tile) }                                   \
    target static void name##_product(const Tile *tile, int64_t a, int64_t b) { BY_LANES(product, tile, a, b) }   \
    target static void name##_differentiate(const Tile *tile, float *sums) { differentiate(tile, sums); }         \
    target static void name##_count(const Call *call, int64_t *n, int64_t a, int64_t b) { count_rows(call, n, a, b); } \
    target static int name##_in_range(const Paths *paths, int64_t width) { return in_range(paths, width); }

COMPILE(portable, )
static const Routines PORTABLE = {
    portable_enter, portable_product, portable_leave, portable_differentiate, portable_count, portable_in_range};

#ifdef AVX2
COMPILE(avx2, AVX2)

/* For each mask byte, the packed value that each of its 8 columns takes. A dropped column has its top bit set. */
static int32_t EXPAND[256][8] __attribute__((aligned(32)));

__attribute__((constructor)) static void fill_expand(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, taken = 0; bit < 8; bit++) EXPAND[byte][bit] = byte >> bit & 1 ? taken++ : INT32_MIN;
}

AVX2 INLINE __m256 add_byte(__m256 sum, unsigned byte, const float **value, const float *x) {
    __m256i index = _mm256_load_si256((const __m256i *)EXPAND[byte]);
    __m256 spread = _mm256_permutevar8x32_ps(_mm256_loadu_ps(*value), index);
    *value += __builtin_popcount(byte);
    spread = _mm256_blendv_ps(spread, _mm256_setzero_ps(), _mm256_castsi256_ps(index));
    return _mm256_fmadd_ps(spread, _mm256_loadu_ps(x), sum);
}

AVX2 static void avx2_rows(const Tile *tile, int64_t first, int64_t last) {
    const Call *call = tile->call;
    int64_t i = first, whole = call->inputs / 8, row_bytes = (call->inputs + 7) / 8;
    /* Each step loads 8 values, kept or not, so the rows at the very end take the general routine. */
    for (; tile->lanes == 1 && i < last && tile->starts[i + 1] + 8 <= call->kept; i++) {
        const uint8_t *row = call->mask + i * row_bytes;
        const float *value = call->values + tile->starts[i];
        __m256 even = _mm256_setzero_ps(), odd = even;
        int64_t b = 0;
        for (; b + 2 <= whole; b += 2) {
            __builtin_prefetch(value + 256);
            even = add_byte(even, row[b], &value, tile->in + 8 * b);
            odd = add_byte(odd, row[b + 1], &value, tile->in + 8 * b + 8);
        }
        even += odd;
        float sum = ((even[0] + even[1]) + (even[2] + even[3])) + ((even[4] + even[5]) + (even[6] + even[7]));
        for (uint64_t rest = mask_word(row, b, row_bytes); rest; rest &= rest - 1)
            sum += *value++ * tile->in[8 * b + __builtin_ctzll(rest)];
        tile->out[i] = sum;
    }
    if (i < last) avx2_product(tile, i, last);
}

static const Routines WITH_AVX2 = {avx2_enter, avx2_rows, avx2_leave, avx2_differentiate, avx2_count, avx2_in_range};
#endif

static const Routines *routines_for(const Call *call) {
#ifdef AVX2
    if (!call->portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &WITH_AVX2;
#endif
    return &PORTABLE;
}

/* Turns the counts in starts[1..] into offsets. Done on every call, so a damaged mask cannot cause a stray read. */
static int accumulate(const Call *call, int64_t *starts) {
    starts[0] = 0;
    for (int64_t i = 1; i <= call->outputs; i++) {
        if (starts[i] < 0) return BAD_MASK;
        starts[i] += starts[i - 1];
    }
    return starts[call->outputs] == call->kept ? OK : BAD_MASK;
}

int structured_linear(const Call *call) {
    const Routines *run = routines_for(call);
    int64_t n = call->inputs, m = call->outputs, tokens = call->tokens;
    if (!run->in_range(&call->in_paths, n) || !run->in_range(&call->out_paths, m)) return BAD_ORDER;
    if (!tokens) return OK;

    int lanes = tokens <= FEW_TOKENS ? 1 : tokens <= 16 ? 16 : tokens <= 32 ? 32 : MAX_LANES;
    int64_t tiles = (tokens + lanes - 1) / lanes, slots = lanes == 1 ? tiles : MIN(tiles, call->threads);
    int64_t blocks = call->mask ? (m + ROW_BLOCK - 1) / ROW_BLOCK : 0;
    int64_t slot_floats = ((n + m) * (lanes + 1) + 15) / 16 * 16;
    float *scratch = aligned_alloc(64, slots * slot_floats * sizeof(float));
    int64_t *starts = malloc((m + 1) * sizeof(int64_t));
    int status = scratch && starts ? OK : NO_MEMORY;
#define TILE(index, slot) \
    (&(Tile){call, lanes, (index) * lanes, starts, scratch + (slot) * slot_floats, \
             scratch + (slot) * slot_floats + n * lanes, scratch + (slot) * slot_floats + (n + m) * lanes})

    if (status == OK)
#pragma omp parallel num_threads(call->threads)
    {
        if (call->mask) {
#pragma omp for
            for (int64_t b = 0; b < blocks; b++)
                run->count_rows(call, starts + 1, b * ROW_BLOCK, MIN((b + 1) * ROW_BLOCK, m));
#pragma omp single
            status = accumulate(call, starts);
        }
        for (int64_t base = 0; status == OK && base < tiles; base += slots) {
            int64_t count = MIN(slots, tiles - base);
#pragma omp for
            for (int64_t s = 0; s < count; s++) run->enter(TILE(base + s, s));
#pragma omp for
            for (int64_t job = 0; job < count * blocks; job++) {
                /* Lone tokens take turns at one block of rows while it is in cache; a tile stays on one thread. */
                int64_t s = lanes == 1 ? job % count : job / blocks, b = lanes == 1 ? job / count : job % blocks;
                run->product(TILE(base + s, s), b * ROW_BLOCK, MIN((b + 1) * ROW_BLOCK, m));
            }
#pragma omp for
            for (int64_t s = 0; s < count; s++) run->leave(TILE(base + s, s));
        }
    }
    free(scratch);
    free(starts);
    return status;
}

/* `sums` is [threads][depth][inputs - 1], zeroed. Each thread adds to its own part, so the result is repeatable. */
int paths_gradient(const Call *call, float *sums) {
    const Routines *run = routines_for(call);
    int64_t n = call->inputs, depth = call->in_paths.depth, level = n * GRADIENT_LANES;
    if (!run->in_range(&call->in_paths, n)) return BAD_ORDER;
    int64_t slot_floats = (depth + 3) * level;
    float *scratch = aligned_alloc(64, call->threads * slot_floats * sizeof(float));
    if (!scratch) return NO_MEMORY;
#pragma omp parallel for num_threads(call->threads)
    for (int64_t s = 0; s < call->threads; s++) {
        float *own = scratch + s * slot_floats;
        Tile tile = {call, GRADIENT_LANES, s * GRADIENT_LANES, NULL, own + 2 * level, own + level, own};
        for (; tile.first_token < call->tokens; tile.first_token += call->threads * GRADIENT_LANES)
            run->differentiate(&tile, sums + s * depth * (n - 1));
    }
    free(scratch);
    return OK;
}

/* Copies the kept values into the zeroed [outputs][inputs] matrix y or, with `gather`, from the matrix x into y. */
int move_values(const Call *call, int gather) {
    int64_t n = call->inputs, m = call->outputs, row_bytes = (n + 7) / 8;
    int64_t *starts = malloc((m + 1) * sizeof(int64_t));
    if (!starts) return NO_MEMORY;
    routines_for(call)->count_rows(call, starts + 1, 0, m);
    int status = accumulate(call, starts);
    if (status == OK)
#pragma omp parallel for num_threads(call->threads)
        for (int64_t i = 0; i < m; i++)
            for (int64_t at = 0, next = starts[i]; at < row_bytes; at += 8)
                for (uint64_t word = mask_word(call->mask + i * row_bytes, at, row_bytes); word; word &= word - 1) {
                    int64_t place = i * n + 8 * at + __builtin_ctzll(word);
                    if (gather) call->y[next++] = call->x[place];
                    else call->y[place] = call->values[next++];
                }
    free(starts);
    return status;
}
