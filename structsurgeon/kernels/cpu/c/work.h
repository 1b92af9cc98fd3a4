/* What the entry points keep while a call runs. */
#pragma once
#include <stdatomic.h>

#include "call.h"
#include "threads.h"

/* One allocation, cut into pieces. Its user lays it out twice: with no memory to measure it, and then with. */
typedef struct {
    char *memory;
    int64_t used;
} Space;

typedef struct {
    Call call;
    const Routines *run;
    int64_t *starts; /* where each sparse row begins in values, or each ROW_BLOCK of grouped rows in codes */
    float *own;      /* [threads][own_floats] */
    int64_t own_floats;
    atomic_int status;
    char *memory;
} Work;

SHARED void *take(Space *space, int64_t bytes) {
    void *piece = space->memory ? space->memory + space->used : NULL;
    space->used += ROUND_UP(bytes, 64);
    return piece;
}

/* Gives a space that has been measured its memory, and returns what is to be freed. */
SHARED char *allocate(Space *space) {
    char *memory = malloc(space->used + 64); /* glibc's aligned_alloc splits blocks, and then does not reuse them. */
    *space = (Space){memory ? memory + (-(uintptr_t)memory & 63) : NULL};
    return memory;
}

SHARED float *take_floats(Space *space, int64_t count) { return take(space, count * sizeof(float)); }

SHARED float *own_space(const Work *work, int thread) { return work->own + thread * ROUND_UP(work->own_floats, STRIP); }

/* A way to run a call, as the first member of its own structure. `lay_out` takes its pieces and sets `own_floats`. */
typedef void LayOut(Work *, Space *);
typedef void Steps(Work *);

HIDDEN const Routines *routines_for(int64_t level);
/* Checks and prepares what every call has, and returns the status. The caller frees the work's `memory`. */
HIDDEN int begin(Work *, const Call *, LayOut *);
/* The same, then `steps`, and the memory is freed. */
HIDDEN int perform(Work *, const Call *, LayOut *, Steps *);

HIDDEN void count_block(void *work, int64_t block, int thread);
HIDDEN int accumulate_counts(Work *);
HIDDEN int find_rows(Work *, Rows *, int64_t first, int64_t last);
HIDDEN void lay_out_tiles(const Call *, Layout *, Space *);

enum { MOST_SIBLINGS = 3 }; /* layers that read one input */

HIDDEN int by_tiles(const Call *), by_tokens(const Call *), by_strips(const Call *);
HIDDEN int by_batches(const Call *, int count), mixes_alike(const Call *, const Call *);
HIDDEN int sibling_linears(const Call *, int count);
int structured_linear(const Call *);
HIDDEN int decode_trellis_rows(const Call *);
