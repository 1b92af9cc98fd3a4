/* The trellis encoder: Viterbi's search for a tile's bit stream, with error feedback along the columns.
 * formats/trellis.py defines the stream, and ../viterbi.py packs `Search`. */
#include "call.h"
#include "threads.h"

enum {
    HEIGHT = 16,    /* rows of a tile */
    WINDOWS = 4096, /* at most */
    STATES = 512,   /* at most: a state is the part of a window that the next one keeps */
    DEPTH = 32,     /* columns whose codes can still change. Paths merge within a few. */
    AT_ONCE = 4,    /* columns that take the feedback of the settled ones in one pass */
    UNIFORM = 16,   /* the rate at which a weight is a plain byte */
    BRANCH = 63,    /* The low bits of a cost say which branch it came by, so that one minimum finds both. */
};

typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t word __attribute__((may_alias));

typedef struct {
    int64_t tiles, columns, level, threads;
    const uint8_t *rates;  /* [tiles], in half bits */
    const float *levels;   /* [rate][WINDOWS] */
    const float *gains;    /* [tiles], on the targets after feedback */
    const float *rows;     /* [tiles][HEIGHT], what each row's squared error costs */
    const float *pivots;   /* [columns], and each column's */
    const float *feedback; /* [columns][columns]: row j has what column j takes of each earlier error. Or NULL. */
    const float *targets;  /* [tiles][columns][HEIGHT] */
    float *errors;         /* likewise: the targets less their levels */
    uint16_t *windows;     /* likewise */
    char *scratch;         /* a `Paths` for each thread */
} Search;

typedef struct {
    _Alignas(64) float costs[2][STATES], spread[WINDOWS];
    uint8_t branches[DEPTH][HEIGHT][STATES];
} Paths;

int64_t viterbi_scratch(void) { return sizeof(Paths); }

SHARED int bits_of_row(int rate, int row) { return (row + 1) * rate / 2 - row * rate / 2; }
SHARED int window_bits(int rate) { return rate < 7 ? 10 : 12; }

/* gcc does not find AVX2's minimum by itself. */
SHARED ints lesser(ints a, ints b, const int avx2) {
#if defined(__x86_64__) && defined(__OPTIMIZE__) && !defined(__clang__)
    if (avx2) {
        __asm__("vpminsd %1, %0, %0" : "+x"(a) : "x"(b));
        return a;
    }
#endif
    return (a & (a < b)) | (b & (a >= b));
}

/* One weight. Costs are not negative, so they compare as integers. */
SHARED void advance(float *restrict after, uint8_t *restrict branches, const float *before, float *restrict spread,
                    const float *levels, float target, float weight, const int size, const int bits,
                    const int next_bits, const int avx2) {
    const int states = 1 << (size - next_bits);
    if (bits < 3) /* The lanes of a vector then come from several states. */
        for (int state = 0; state < 1 << (size - bits); state++)
            for (int k = 0; k < 1 << bits; k++) spread[(state << bits) + k] = before[state];
    floats shift = (floats){0} - target * weight;
    for (int state = 0; state < states; state += 32) {
        ints best[4];
        for (int v = 0; v < 4; v++) best[v] = (ints){0} + INT32_MAX;
        ints branch = {0};
        for (int first = state; first < 1 << size; first += states, branch += 1)
            _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) {
                int window = first + 8 * v;
                floats miss = *(const floats *)(levels + window) * weight + shift;
                floats cost = bits < 3 ? miss * miss + *(floats *)(spread + window)
                                       : miss * miss + before[(first >> bits) + (8 * v >> bits)];
                ints marked = ((ints)cost & ~BRANCH) | branch;
                best[v] = lesser(best[v], marked, avx2);
            }
        for (int v = 0; v < 4; v++) *(ints *)(after + state + 8 * v) = best[v];
    }
    for (int state = 0; state < states; state++) branches[state] = ((const word *)after)[state] & BRANCH;
}

/* The windows and the errors of the best path to the end of `column`, as far back as they have changed. */
SHARED void trace(const Search *search, int64_t tile, int64_t column, Paths *paths, const int rate) {
    const int size = window_bits(rate), states = 1 << (size - bits_of_row(rate, 0));
    float *costs = paths->costs[0], least = costs[0];
    int state = 0;
    for (int other = 1; other < states; other++)
        if (costs[other] < least) least = costs[state = other];
    for (int other = 0; other < states; other++) costs[other] -= least;
    int64_t start = tile * search->columns * HEIGHT, end = MAX(0, column + 1 - DEPTH) * HEIGHT;
    for (int64_t at = (column + 1) * HEIGHT - 1; at >= end; at--) {
        int row = at % HEIGHT, branch = paths->branches[at / HEIGHT % DEPTH][row][state];
        int window = (branch << (size - bits_of_row(rate, row + 1)) | state) & ((1 << size) - 1);
        if (at < column * HEIGHT && search->windows[start + at] == window) break;
        search->windows[start + at] = window;
        search->errors[start + at] = search->targets[start + at] - search->levels[rate * WINDOWS + window];
        state = window >> bits_of_row(rate, row);
    }
}

/* Adds what columns [column, column + count) take of the errors of columns [first, last). */
SHARED void feed(floats fed[][2], const int count, const Search *search, const float *errors, int64_t column,
                 int64_t first, int64_t last) {
    const float *shares[AT_ONCE];
    floats sums[AT_ONCE][2];
    for (int c = 0; c < count; c++) {
        shares[c] = search->feedback + MIN(column + c, search->columns - 1) * search->columns;
        sums[c][0] = fed[c][0], sums[c][1] = fed[c][1];
    }
    for (int64_t k = first; k < last; k++)
        _Pragma("GCC unroll 4") for (int c = 0; c < count; c++) {
            sums[c][0] += *(const floats *)(errors + k * HEIGHT) * shares[c][k];
            sums[c][1] += *(const floats *)(errors + k * HEIGHT + 8) * shares[c][k];
        }
    for (int c = 0; c < count; c++) fed[c][0] = sums[c][0], fed[c][1] = sums[c][1];
}

SHARED void encode(const Search *search, int64_t tile, Paths *paths, const int rate, const int avx2) {
    int64_t start = tile * search->columns * HEIGHT, settled = 0;
    const float *levels = search->levels + rate * WINDOWS, *targets = search->targets + start;
    float *errors = search->errors + start;
    uint16_t *windows = search->windows + start;
    floats fed[AT_ONCE][2];
    for (int state = 0; state < STATES; state++) paths->costs[0][state] = state ? 1e30f : 0;
    for (int64_t column = 0; column < search->columns; column++) {
        if (column % AT_ONCE == 0) {
            memset(fed, 0, sizeof(fed));
            if (search->feedback) feed(fed, AT_ONCE, search, errors, column, 0, settled = MAX(0, column - 12));
        }
        floats(*own)[2] = fed + column % AT_ONCE;
        if (search->feedback) feed(own, 1, search, errors, column, settled, column);
        for (int row = 0; row < HEIGHT; row++) {
            int64_t at = column * HEIGHT + row;
            float target = (targets[at] + (*own)[row / 8][row % 8]) * search->gains[tile];
            float weight = sqrtf(search->pivots[column] * search->rows[tile * HEIGHT + row]);
            target = target > -1e3f ? MIN(target, 1e3f) : -1e3f;
            uint8_t *branches = paths->branches[column % DEPTH][row];
            const int size = window_bits(rate), even = bits_of_row(rate, 0), odd = bits_of_row(rate, 1);
            float *from = paths->costs[row % 2], *to = paths->costs[1 - row % 2];
            if (rate == UNIFORM) {
                windows[at] = (int)MIN(MAX(target + 128, 0), 255);
                errors[at] = targets[at] - levels[windows[at]];
            } else if (row % 2 && odd != even)
                advance(to, branches, from, paths->spread, levels, target, weight, size, odd, even, avx2);
            else advance(to, branches, from, paths->spread, levels, target, weight, size, even, odd, avx2);
        }
        if (rate != UNIFORM) trace(search, tile, column, paths, rate);
    }
    /* Where two paths did not merge in time, the windows do not join up. The stream's own are the ones that count. */
    for (int64_t at = 0, window = 0; at < search->columns * HEIGHT; at++) {
        int bits = bits_of_row(rate, at % HEIGHT);
        windows[at] = window = (window << bits | (windows[at] & ((1 << bits) - 1))) & (WINDOWS - 1);
        errors[at] = targets[at] - levels[window];
    }
}

#define RATE(rate) case rate: encode(search, tile, (Paths *)search->scratch + thread, rate, avx2); break;
#define ENCODER(name, wide)                                                                            \
    static void name(void *given, int64_t tile, int thread) {                                          \
        const Search *search = given;                                                                  \
        const int avx2 = wide;                                                                         \
        switch (search->rates[tile]) {                                                                 \
            RATE(2) RATE(3) RATE(4) RATE(5) RATE(6) RATE(7) RATE(8) RATE(9) RATE(10) RATE(12) RATE(16) \
        }                                                                                              \
    }

ENCODER(encode_portably, 0)
#ifdef __x86_64__
__attribute__((target("avx2,fma"))) ENCODER(encode_with_avx2, 1)
#endif

void viterbi(Search *search) {
    Job *job = encode_portably;
#ifdef __x86_64__
    if (search->level) job = encode_with_avx2;
#endif
    share(search->threads, search->tiles, job, search);
}
