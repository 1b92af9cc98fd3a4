/* Quantizes one group of columns to grouped codes. The solver has both routines in plain torch too.
 * The scales that a row may take lie side by side in arrays of TRIALS, which the compiler turns into vectors. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

#define INLINE static inline __attribute__((always_inline))
#define EACH_TRIAL _Pragma("omp simd") for (int trial = 0; trial < TRIALS; trial++)

enum { GROUP = 64, TRIALS = 16 };
/* A stored scale is the exponent and the first three bits of a float32, counted from 2^-24. */
enum { DROPPED_BITS = 20, LEAST_STEP = (127 - 24) * 8, SCALES = 256 };
static const float HEADROOM = 1.5f; /* The largest scale tried, over the least that clips nothing. */

typedef struct {
    int64_t rows, columns, level, threads;
    const float *targets;         /* [rows][columns] */
    const float *pivots;          /* [columns] */
    const uint8_t *widths;        /* [rows] to quantize, [choices] to estimate */
    const float *column_feedback; /* [columns][columns], read above the diagonal */
    const float *row_feedback;    /* [rows][rows], read above the diagonal, or NULL */
    uint8_t *codes;               /* [rows][columns] */
    uint8_t *scales;              /* [rows] */
    float *errors;                /* [rows][columns] from quantizing, [rows][choices] from estimating */
    int64_t choices;
} Tile;

typedef struct {
    float steps[TRIALS], inverses[TRIALS], costs[TRIALS], half;
    int first;
} Trials;

INLINE float largest_of(const float *values, int64_t count) {
    float largest = 0;
    for (int64_t at = 0; at < count; at++) largest = fabsf(values[at]) > largest ? fabsf(values[at]) : largest;
    return largest;
}

INLINE void begin(Trials *trials, float largest, int width) {
    trials->half = (float)(1 << (width - 1));
    float top = HEADROOM * largest / trials->half;
    int32_t bits;
    memcpy(&bits, &top, sizeof bits);
    int first = (bits >> DROPPED_BITS) - LEAST_STEP - (TRIALS - 1);
    trials->first = first < 0 ? 0 : first > SCALES - TRIALS ? SCALES - TRIALS : first;
    int32_t steps[TRIALS];
    EACH_TRIAL steps[trial] = (trials->first + trial + LEAST_STEP) << DROPPED_BITS;
    memcpy(trials->steps, steps, sizeof steps);
    EACH_TRIAL trials->inverses[trial] = 1 / trials->steps[trial], trials->costs[trial] = 0;
}

/* The nearest half-integer between -half and half. A NaN takes the lowest. */
INLINE float nearest(float value, float half) {
    float code = value + half, top = 2 * half - 1;
    code = code > 0 ? code : 0;
    code = code < top ? code : top;
    return (float)(int32_t)code + (0.5f - half);
}

INLINE int cheapest(const Trials *trials) {
    int best = 0;
    for (int trial = 1; trial < TRIALS; trial++) best = trials->costs[trial] < trials->costs[best] ? trial : best;
    return best;
}

INLINE void estimate_row(const Tile *tile, int64_t row) {
    const float *targets = tile->targets + row * tile->columns;
    float largest = largest_of(targets, tile->columns);
    for (int64_t choice = 0; choice < tile->choices; choice++) {
        Trials trials;
        begin(&trials, largest, tile->widths[choice]);
        for (int64_t column = 0; column < tile->columns; column++) {
            float target = targets[column], pivot = tile->pivots[column];
            EACH_TRIAL {
                float miss = target - trials.steps[trial] * nearest(target * trials.inverses[trial], trials.half);
                trials.costs[trial] += pivot * miss * miss;
            }
        }
        tile->errors[row * tile->choices + choice] = trials.costs[cheapest(&trials)];
    }
}

/* With row feedback, `errors` holds for each later row what the rows before have fed to it. */
INLINE void round_row(const Tile *tile, int64_t row) {
    int64_t columns = tile->columns;
    const float *targets = tile->targets + row * columns;
    float *errors = tile->errors + row * columns;
    float aims[GROUP], moved[GROUP][TRIALS], levels[GROUP][TRIALS];
    for (int64_t column = 0; column < columns; column++) {
        aims[column] = targets[column] + errors[column];
        EACH_TRIAL moved[column][trial] = aims[column];
    }
    Trials trials;
    begin(&trials, largest_of(aims, columns), tile->widths[row]);
    for (int64_t column = 0; column < columns; column++) {
        float fed[TRIALS], pivot = tile->pivots[column];
        EACH_TRIAL {
            levels[column][trial] = nearest(moved[column][trial] * trials.inverses[trial], trials.half);
            float rounded = trials.steps[trial] * levels[column][trial], miss = moved[column][trial] - rounded;
            trials.costs[trial] += pivot * miss * miss;
            fed[trial] = aims[column] - rounded;
        }
        for (int64_t later = column + 1; later < columns; later++) {
            float share = tile->column_feedback[column * columns + later];
            EACH_TRIAL moved[later][trial] += share * fed[trial];
        }
    }
    int best = cheapest(&trials);
    tile->scales[row] = (uint8_t)(trials.first + best);
    for (int64_t column = 0; column < columns; column++) {
        tile->codes[row * columns + column] = (uint8_t)(levels[column][best] + (trials.half - 0.5f));
        errors[column] = aims[column] = targets[column] - trials.steps[best] * levels[column][best];
    }
    for (int64_t later = row + 1; tile->row_feedback && later < tile->rows; later++) {
        float share = tile->row_feedback[row * tile->rows + later], *into = tile->errors + later * columns;
        for (int64_t column = 0; column < columns; column++) into[column] += share * aims[column];
    }
}

typedef void Routine(const Tile *, int64_t);
static void estimate_portably(const Tile *tile, int64_t row) { estimate_row(tile, row); }
static void round_portably(const Tile *tile, int64_t row) { round_row(tile, row); }
#ifdef __x86_64__
#define WIDE __attribute__((target("avx2,fma")))
#else
#define WIDE
#endif
WIDE static void estimate_widely(const Tile *tile, int64_t row) { estimate_row(tile, row); }
WIDE static void round_widely(const Tile *tile, int64_t row) { round_row(tile, row); }

enum { ROWS_IN_A_JOB = 32, MOST_ROWS_ALONE = 256 };

typedef struct {
    const Tile *tile;
    Routine *routine;
} Rows;

static void some_rows(void *work, int64_t job, int thread) {
    const Rows *rows = work;
    int64_t start = job * ROWS_IN_A_JOB;
    for (int64_t row = start; row < start + ROWS_IN_A_JOB && row < rows->tile->rows; row++)
        rows->routine(rows->tile, row);
}

/* With row feedback each row needs the ones before it. */
static void each_row(const Tile *tile, Routine *routine) {
    int threads = tile->row_feedback || tile->rows <= MOST_ROWS_ALONE ? 1 : tile->threads;
    share(threads, (tile->rows + ROWS_IN_A_JOB - 1) / ROWS_IN_A_JOB, some_rows, &(Rows){tile, routine});
}

void estimate_group(const Tile *tile) { each_row(tile, tile->level ? estimate_widely : estimate_portably); }

/* `errors` comes zeroed. */
void round_group(const Tile *tile) { each_row(tile, tile->level ? round_widely : round_portably); }
