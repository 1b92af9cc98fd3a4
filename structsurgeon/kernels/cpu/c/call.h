/* What the entry points and the routines of each instruction set share. ../call.py packs `Call`. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))
#define SHARED static inline __attribute__((always_inline))
#define HIDDEN __attribute__((visibility("hidden")))

/* Holds a vector in a register here. Else the compiler reorders integer sums or repeats loads, and both cost time. */
#ifndef KEEP
#ifdef __x86_64__
#define KEEP(vector) __asm__ volatile("" : "+v"(vector))
#else
#define KEEP(vector)
#endif
#endif

enum { OK, BAD_MASK, BAD_ORDER, NO_MEMORY, BAD_WIDTHS, BAD_OUTLIERS, BAD_ROW, BAD_RATES };
enum { FLOAT32, BFLOAT16, FLOAT16 };
enum { NO_CORE, SPARSE, LOW_BIT, TRELLIS };
enum { PRODUCT, SOLVE, LOWER_SERIES, UPPER_SERIES };
enum {
    STRIP = 16,     /* tokens that are mixed together: one cache line for each channel */
    FEW_TOKENS = 8, /* up to here the matmul runs along the core's rows, and not across tokens */
    ROW_BLOCK = 96, /* rows of the core in one job */
    TAPS = 128,     /* the longest Sprugnoli series */
    GROUP = 64,     /* columns that share a scale, among a row's weights and among a token's activations */
    PANEL = 1024,   /* bytes of each row in a panel, so that the strip that meets it stays in the first-level cache */
    READ_AHEAD = 6144, /* bytes of codes that are asked for before their turn: about what arrives during one wait */
};

/* `prepare` replaces those of another type with a float32 copy. */
typedef struct {
    const float *at;
    int64_t type;
} Floats;

typedef struct {
    int64_t kind, depth;
    const uint16_t *order; /* [depth][width], but none for a series */
    Floats coefficients;   /* [depth][width - 1], or a series' [depth][theta_1, theta_3, h_1, h_3] */
    float *derived;        /* set by `prepare`: a solve's pivots, or a series' taps */
} Mixer;

typedef struct {
    int64_t kept, bfloat16;
    const void *values;   /* float32, or bfloat16 */
    const uint8_t *mask;  /* [outputs][ceil(inputs / 8)] */
    int64_t unpack_from;  /* the tokens from which a dense matmul with unpacked panels is the faster */
} Sparse;

/* formats/grouped.py defines the format. */
typedef struct {
    int64_t code_bytes, outliers;
    const uint8_t *codes, *widths, *scales;
    const int32_t *positions;
    Floats column_scales, values;
} LowBit;

/* trellis_codes.h describes the format. */
typedef struct {
    int64_t code_bytes, tail_columns;
    int64_t refined; /* Tiles from this rate up also meet the activations' fine codes. With 0, none does. */
    const uint8_t *codes, *rates, *scales, *tail, *tables;
    Floats column_scales;
} Trellis;

typedef struct {
    int64_t tokens, threads, level;
    int64_t rounded; /* whether a grouped or trellis core quantizes the activations to 8 bits */
    int64_t type;    /* of x and y */
    const void *x;
    void *y;
    int64_t inputs, outputs, core;
    Floats bias;
    Mixer in_mixer, out_mixer;
    Sparse sparse;
    LowBit low_bit;
    Trellis trellis;
} Call;

/* Some of a call's tokens, for the packed sparse core. More than FEW_TOKENS lie as [channel][lane], one token to a
 * lane, so that a mixer's step and a kept weight are both one multiply-add across the lanes. Fewer lie as
 * [token][padded channels]. */
typedef struct {
    const Call *call;
    const int64_t *starts; /* where each row begins in values */
    int64_t first_token;
    int lanes; /* a power of two */
    float *in, *out;
} Tile;

/* One of a few tokens, for the grouped core. Its arrays are padded with zeros, to whole groups and to whole vectors.
 * A group is steps * codes, plus steps * FINER * fine_codes if it is among the refined. */
typedef struct {
    float *x, *out; /* x is after the mixer and the column scales */
    int8_t *codes, *fine_codes;
    float *steps, *sums; /* a sum is that of the group as quantized */
    int32_t *refined;
    int64_t refined_count;
} Token;

/* A group of a strip, quantized: each word holds four consecutive columns of one token. */
typedef struct {
    int32_t codes[GROUP / 4][STRIP];
    float steps[STRIP], sums[STRIP]; /* a sum is that of the codes */
} Block;

/* STRIP tokens, for a matmul with unpacked panels. */
typedef struct {
    int64_t first_token;
    float *x, *out; /* [channel][lane]; there is no `out` without an output mixer */
    Block *coarse, *fine;
    uint8_t *refined; /* for each group, whether `fine` adds to it */
} Strip;

/* Rows [first, last) of the core. The rest is for a grouped one: the first row's codes, and the rows' outliers. */
typedef struct {
    int64_t first, last;
    const uint8_t *codes;
    int64_t first_outlier, last_outlier;
} Rows;

#include "transformer.h"
#include "trellis.h"

/* A `part` of a tile is a strip, or one of a few tokens. `own` is the calling thread's scratch space. */
typedef struct {
    int most_lanes;
    void (*read_floats)(float *to, const void *from, int64_t first, int64_t count, int64_t type);
    int (*in_range)(const Mixer *, int64_t width);
    void (*derive)(const Mixer *, int64_t width);
    void (*differentiate)(const Call *, int64_t first_token, float *own, float *sums);

    void (*count_rows)(const Call *, int64_t *counts, int64_t first_row, int64_t last_row);
    void (*enter_tile)(const Tile *, int part, float *own);
    void (*tile_product)(const Tile *, int64_t first_row, int64_t last_row, float *own);
    void (*leave_tile)(const Tile *, int part, float *own);

    int (*find_blocks)(const Call *, int64_t *starts);
    void (*decode)(const Call *, const Rows *, int64_t to, float *own);
    void (*enter_token)(const Call *, Token *, int64_t index, float *own);
    void (*token_product)(const Call *, const Token *, const Rows *, float *own);
    void (*leave_token)(const Call *, float *out, int64_t index);

    void (*enter_strip)(const Call *, const Strip *, float *own);
    void (*strip_product)(const Call *, const Strip *, int64_t count, const Rows *, const int64_t *starts, float *own);
    void (*leave_strip)(const Call *, float *out, int64_t first_token);

    void (*hash_channels)(uint32_t *hashes, int64_t n);
    float *(*butterfly)(float *x, float *spare, const uint32_t *hashes, int64_t n, int transposed);
    void (*write_floats)(void *to, const float *from, int64_t first, int64_t count, int64_t type);
    int (*find_tiles)(const Call *, Layout *);
    void (*find_order)(const Call *, Layout *);
    void (*decode_trellis_row)(const Call *, const Layout *, int64_t row, int64_t to, int mixed, float *own);
    void (*enter_batch)(const Call *, const Layout *, const Batch *, int64_t first, int64_t last, float *own);
    void (*batch_product)(const Call *, const Layout *, const Batch *, int64_t first, int64_t last, float *own);
    void (*restore_order)(const Call *, const Layout *, int64_t token, float *own);

    void (*normalize)(const Norm *, float *to, const float *from, int64_t rows, int64_t n, float *own);
    void (*add_floats)(float *to, const float *from, int64_t count);
    void (*activate)(float *up, const float *gate, int64_t count, int64_t kind);
    void (*rotate)(float *x, int64_t heads, int64_t size, const float *cosines, const float *sines);
    void (*attend)(const Head *, int64_t first, int64_t last, float *own);
} Routines;

extern HIDDEN const Routines PORTABLE, WITH_AVX2, WITH_AVX512, WITH_VNNI, WITH_NEON;

/* Asks for memory that will soon be read, so that the waits for its cache lines overlap. */
SHARED void prefetch(const void *at, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch((const char *)at + offset, 0, 2);
}

SHARED void prefetch_floats(const Floats *floats, int64_t first, int64_t last) {
    int64_t size = floats->type == FLOAT32 ? 4 : 2;
    if (floats->at) prefetch((const char *)floats->at + first * size, (last - first) * size);
}

/* Up to 64 bits of a mask row, from byte `at`. */
SHARED uint64_t mask_word(const uint8_t *row, int64_t at, int64_t row_bytes) {
    uint64_t word = 0;
    if (at + 8 <= row_bytes) memcpy(&word, row + at, 8);
    else for (int64_t b = at; b < row_bytes; b++) word |= (uint64_t)row[b] << 8 * (b - at);
    return word;
}

/* The floats of scratch space that `strip_product` takes for a panel, before the sums of its strips. */
enum { PANEL_FLOATS = ROW_BLOCK * (PANEL / 4 + STRIP) };
