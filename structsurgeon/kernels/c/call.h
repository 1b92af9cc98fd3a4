/* What the entry points and the routines of each instruction set share. ../cpu.py packs these structures. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(a, b) (((a) + (b) - 1) / (b) * (b))

enum { OK, BAD_MASK, BAD_ORDER, NO_MEMORY };
enum { PRODUCT, SOLVE, LOWER_SERIES, UPPER_SERIES };
enum {
    STRIP = 16,     /* tokens that are mixed together: one cache line for each channel */
    FEW_TOKENS = 8, /* up to here the product runs along the mask's rows, and not across tokens */
    ROW_BLOCK = 96, /* rows of the core in one job */
    TAPS = 128,     /* the longest Sprugnoli series */
};

typedef struct {
    int64_t kind, depth;
    const uint16_t *order;     /* [depth][width], but none for a series */
    const float *coefficients; /* [depth][width - 1], or a series' [depth][theta_1, theta_3, h_1, h_3] */
    float *derived;            /* set by the entry point: a solve's pivots, or a series' taps */
} Mixer;

typedef struct {
    int64_t tokens, threads, level;
    const float *x;
    float *y;
    int64_t inputs, outputs, kept, bfloat16;
    const float *bias;
    const void *values;  /* float32, or bfloat16 */
    const uint8_t *mask; /* [outputs][ceil(inputs / 8)], or NULL to run in_mixer alone */
    Mixer in_mixer, out_mixer;
} Call;

/* Some of a call's tokens. More than FEW_TOKENS lie as [channel][lane], one token to a lane, so that a mixer's
 * step and a kept weight are both one multiply-add across the lanes. Fewer lie as [token][padded channels]. */
typedef struct {
    const Call *call;
    const int64_t *starts; /* where each row begins in values */
    int64_t first_token;
    int lanes; /* a power of two */
    float *in, *out;
} Tile;

/* A `part` of a tile is a strip, or one of a few tokens. `own` is the calling thread's scratch space. */
typedef struct {
    int most_lanes;
    void (*derive)(const Mixer *, int64_t width);
    void (*enter)(const Tile *, int part, float *own);
    void (*product)(const Tile *, int64_t first_row, int64_t last_row, float *own);
    void (*leave)(const Tile *, int part, float *own);
    void (*differentiate)(const Call *, int64_t first_token, float *own, float *sums);
    void (*count_rows)(const Call *, int64_t *counts, int64_t first_row, int64_t last_row);
    int (*in_range)(const Mixer *, int64_t width);
} Routines;

extern const Routines PORTABLE, WITH_AVX2, WITH_AVX512;

/* Up to 64 bits of a mask row, from byte `at`. */
static inline __attribute__((always_inline)) uint64_t mask_word(const uint8_t *row, int64_t at, int64_t row_bytes) {
    uint64_t word = 0;
    if (at + 8 <= row_bytes) memcpy(&word, row + at, 8);
    else for (int64_t b = at; b < row_bytes; b++) word |= (uint64_t)row[b] << 8 * (b - at);
    return word;
}
