/* Quantizes one group of columns to a block type, in which a weight is `step * level - offset`.
 * The steps and offsets that a row may take lie side by side in arrays of TRIALS, which become vectors. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

#define INLINE static inline __attribute__((always_inline))
#define EACH_TRIAL _Pragma("omp simd") for (int trial = 0; trial < TRIALS; trial++)

enum { WIDEST = 128, SIDE = 8, TRIALS = SIDE * SIDE, TABLE = 16 };
/* The largest weight is tried at this many times the outermost level, and up to two levels beyond that one. */
static const float LEAST_REACH = 0.85f, FURTHEST = 2.0f;

typedef struct {
    int64_t rows, columns, level, threads, pivot_stride;
    int64_t count, is_uniform, least_scale, most_scale, most_min;
    const float *levels;          /* [count], rising. Unless they are uniform there are TABLE of them. */
    const float *targets;         /* [rows][columns] */
    const float *pivots;          /* [columns] at every pivot_stride */
    const float *units;           /* [rows][2]: what a scale and a min of 1 stand for. NULL where a scale is a float. */
    const float *column_feedback; /* [columns][columns], read above the diagonal, or NULL */
    const float *row_feedback;    /* [rows][rows], likewise */
    uint8_t *codes;               /* [rows][columns] */
    float *scales;                /* [rows][2]: the scale and the min */
    float *errors;                /* [rows][columns] */
} Tile;

typedef struct {
    float scales[TRIALS], mins[TRIALS];
} Trials;

/* A NaN takes the lowest. */
INLINE float within(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

INLINE float whole(float value, float low, float high) { return (int32_t)(within(value, low, high) - low + 0.5f) + low; }

/* Rounded to what float16 and bfloat16 both hold, but not to zero. */
INLINE float in_halves(float size) {
    uint32_t bits;
    size = within(size, 0x1p-24f, 0x1p15f);
    memcpy(&bits, &size, sizeof bits);
    bits = (bits + 0x8000) & 0xFFFF0000;
    memcpy(&size, &bits, sizeof bits);
    return size < 0x1p-14f ? whole(size * 0x1p24f, 0, 1024) * 0x1p-24f : size;
}

/* Where a scale may be negative, half of the trials turn the levels round. */
INLINE void try_scales(Trials *trials, const Tile *tile, const float *units, float low, float high) {
    int each = tile->least_scale < 0 ? TRIALS / 2 : TRIALS;
    float below = -tile->levels[0], above = tile->levels[tile->count - 1];
    float spacing = (1 + 2 * FURTHEST / tile->count - LEAST_REACH) / (each - 1);
    float upright = -low / below > high / above ? -low / below : high / above;
    float turned = -low / above > high / below ? -low / above : high / below;
    EACH_TRIAL {
        float size = (trial < each ? upright : turned) / (LEAST_REACH + spacing * (trial & (each - 1)));
        float sign = trial < each ? 1 : -1;
        trials->scales[trial] = sign * size, trials->mins[trial] = 0;
    }
    if (units) {
        EACH_TRIAL trials->scales[trial] = whole(trials->scales[trial] / units[0], tile->least_scale, tile->most_scale);
    } else {
        EACH_TRIAL trials->scales[trial] = copysignf(in_halves(fabsf(trials->scales[trial])), trials->scales[trial]);
    }
}

/* Scales up to about the one that spans the weights, each with the mins that about centre its levels on them. */
INLINE void try_scales_and_mins(Trials *trials, const Tile *tile, const float *units, float low, float high) {
    float top = tile->count - 1, first = whole((high - low) / top / units[0] - 5, 0, tile->most_scale + 1 - SIDE);
    EACH_TRIAL {
        float scale = first + trial / SIDE, centred = (scale * units[0] * top - high - low) / 2 / units[1];
        trials->scales[trial] = scale;
        trials->mins[trial] = whole(centred - (SIDE - 1) / 2.0f, 0, tile->most_min + 1 - SIDE) + trial % SIDE;
    }
}

INLINE void find_nearest(const Tile *tile, const float *restrict values, float *restrict found) {
    const float *levels = tile->levels, low = levels[0], high = levels[tile->count - 1];
    if (tile->is_uniform) {
        EACH_TRIAL found[trial] = whole(values[trial], low, high);
        return;
    }
    EACH_TRIAL found[trial] = low;
    for (int at = 1; at < TABLE; at++) {
        float middle = (levels[at - 1] + levels[at]) / 2, rise = levels[at] - levels[at - 1];
        EACH_TRIAL found[trial] += values[trial] > middle ? rise : 0;
    }
}

/* With row feedback, `errors` holds for each later row what the rows before have fed to it. */
INLINE void round_row(const Tile *tile, int64_t row) {
    int64_t columns = tile->columns;
    const float *targets = tile->targets + row * columns, *pivots = tile->pivots + row * tile->pivot_stride;
    const float *units = tile->units ? tile->units + 2 * row : NULL;
    float *errors = tile->errors + row * columns, aims[WIDEST], low = 0, high = 0;
    for (int64_t column = 0; column < columns; column++) {
        float aim = aims[column] = targets[column] + errors[column];
        low = aim < low ? aim : low, high = aim > high ? aim : high;
    }
    Trials trials;
    if (tile->most_min) try_scales_and_mins(&trials, tile, units, low, high);
    else try_scales(&trials, tile, units, low, high);

    float steps[TRIALS], inverses[TRIALS], offsets[TRIALS], costs[TRIALS], levels[WIDEST][TRIALS], left[WIDEST][TRIALS];
    float step_unit = units ? units[0] : 1, offset_unit = units ? units[1] : 0;
    EACH_TRIAL {
        steps[trial] = trials.scales[trial] * step_unit, offsets[trial] = trials.mins[trial] * offset_unit;
        inverses[trial] = 1 / steps[trial], costs[trial] = 0;
    }
    for (int64_t column = 0; column < columns; column++) {
        float moved[TRIALS], scaled[TRIALS], aim = aims[column], pivot = pivots[column];
        EACH_TRIAL moved[trial] = aim;
        for (int64_t earlier = 0; tile->column_feedback && earlier < column; earlier++) {
            float share = tile->column_feedback[earlier * columns + column];
            EACH_TRIAL moved[trial] += share * left[earlier][trial];
        }
        EACH_TRIAL scaled[trial] = (moved[trial] + offsets[trial]) * inverses[trial];
        find_nearest(tile, scaled, levels[column]);
        EACH_TRIAL {
            float rounded = steps[trial] * levels[column][trial] - offsets[trial], miss = moved[trial] - rounded;
            costs[trial] += pivot * miss * miss, left[column][trial] = aim - rounded;
        }
    }
    int best = 0;
    for (int trial = 1; trial < TRIALS; trial++) best = costs[trial] < costs[best] ? trial : best;
    tile->scales[2 * row] = trials.scales[best], tile->scales[2 * row + 1] = trials.mins[best];
    for (int64_t column = 0; column < columns; column++) {
        int code = tile->is_uniform ? (int)(levels[column][best] - tile->levels[0]) : 0;
        for (int at = 1; !tile->is_uniform && at < TABLE; at++) code += levels[column][best] >= tile->levels[at];
        tile->codes[row * columns + column] = (uint8_t)code;
        errors[column] = aims[column] = left[column][best] - errors[column];
    }
    for (int64_t later = row + 1; tile->row_feedback && later < tile->rows; later++) {
        float share = tile->row_feedback[row * tile->rows + later], *into = tile->errors + later * columns;
        for (int64_t column = 0; column < columns; column++) into[column] += share * aims[column];
    }
}

enum { ROWS_IN_A_JOB = 32, MOST_ROWS_ALONE = 64 };

INLINE void round_rows(const Tile *tile, int64_t job) {
    int64_t start = job * ROWS_IN_A_JOB;
    for (int64_t row = start; row < start + ROWS_IN_A_JOB && row < tile->rows; row++) round_row(tile, row);
}

static void portably(void *tile, int64_t job, int thread) { round_rows(tile, job); }
#ifdef __x86_64__
__attribute__((target("avx2,fma")))
#endif
static void widely(void *tile, int64_t job, int thread) { round_rows(tile, job); }

/* `errors` comes zeroed. With row feedback each row needs the ones before it. */
void round_block(Tile *tile) {
    int threads = tile->row_feedback || tile->rows <= MOST_ROWS_ALONE ? 1 : tile->threads;
    share(threads, (tile->rows + ROWS_IN_A_JOB - 1) / ROWS_IN_A_JOB, tile->level ? widely : portably, tile);
}
