/* The entry points, which check their arguments and share the work between threads.
 * ../reference.py defines each step in plain torch. */
#include "call.h"
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#endif

/* The best instruction set of this processor: 0 is portable, 1 is AVX2 and 2 is AVX-512. */
int best_level(void) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (HAS("avx2") && HAS("fma") && HAS("bmi")) return HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") ? 2 : 1;
#endif
    return 0;
}

static const Routines *routines_for(const Call *call) {
#ifdef __x86_64__
    if (call->level) return call->level == 2 ? &WITH_AVX512 : &WITH_AVX2;
#endif
    return &PORTABLE;
}

static float *floats(int64_t count) { return aligned_alloc(64, ROUND_UP(count + 1, STRIP) * sizeof(float)); }

static int64_t derived_size(const Mixer *mixer, int64_t width) {
    return ROUND_UP(mixer->depth * (mixer->kind == PRODUCT ? 0 : mixer->kind == SOLVE ? width : 2 * TAPS + 1), STRIP);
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

/* The widest tile that `tokens` fill to more than three quarters, or that holds a few. */
static int lanes_for(int64_t tokens, int most) {
    int lanes = most;
    while (lanes > 1 && (lanes > STRIP ? 4 * tokens <= 3 * lanes : 2 * tokens <= lanes)) lanes /= 2;
    return lanes;
}

/* y = out_mixer(core(in_mixer(x))) + bias, in rounds of at most one tile for each thread. */
int structured_linear(const Call *given) {
    Call call = *given;
    const Routines *run = routines_for(&call);
    int64_t n = call.inputs, m = call.outputs, blocks = call.mask ? (m + ROW_BLOCK - 1) / ROW_BLOCK : 0;
    if (!run->in_range(&call.in_mixer, n) || !run->in_range(&call.out_mixer, m)) return BAD_ORDER;

    int64_t widest = lanes_for(call.tokens, run->most_lanes), slots = MIN(call.threads, call.tokens / widest + 1);
    int64_t in_size = ROUND_UP(n, STRIP) * widest, tile_size = in_size + ROUND_UP(m, STRIP) * widest;
    int64_t own_size = ROUND_UP(MAX(ROW_BLOCK * n + STRIP, m * STRIP), STRIP);
    int64_t in_derived = derived_size(&call.in_mixer, n), derived = in_derived + derived_size(&call.out_mixer, m);
    float *scratch = floats(derived + slots * tile_size + call.threads * own_size);
    int64_t *starts = malloc((m + 1) * sizeof(int64_t));
    int status = scratch && starts ? OK : NO_MEMORY;
    if (status == OK) {
        call.in_mixer.derived = scratch, call.out_mixer.derived = scratch + in_derived;
        run->derive(&call.in_mixer, n);
#define TILE(slot) \
    (&(Tile){&call, starts, token + (slot) * lanes, lanes, tiles + (slot) * tile_size, tiles + (slot) * tile_size + in_size})
#pragma omp parallel num_threads(call.threads)
        {
            float *tiles = scratch + derived, *own = tiles + slots * tile_size + omp_get_thread_num() * own_size;
            for (int64_t token = 0; token < call.tokens;) {
                int lanes = lanes_for(call.tokens - token, widest), parts = lanes < STRIP ? lanes : lanes / STRIP;
                int64_t count = MAX(1, MIN(slots, (call.tokens - token) / lanes)), entries = count * parts;
                /* In the first round, threads with nothing to mix get on with what every round needs. */
#pragma omp for schedule(dynamic)
                for (int64_t job = 0; job < entries + (token ? 0 : 1 + blocks); job++) {
                    int64_t first = (job - entries - 1) * ROW_BLOCK;
                    if (job < entries) run->enter(TILE(job / parts), job % parts, own);
                    else if (job == entries) run->derive(&call.out_mixer, m);
                    else run->count_rows(&call, starts + 1, first, MIN(first + ROW_BLOCK, m));
                }
                if (!token && call.mask) {
#pragma omp single
                    status = accumulate(&call, starts);
                }
                if (status != OK) break;
#pragma omp for
                for (int64_t job = 0; job < count * blocks; job++) {
                    int64_t first = job % blocks * ROW_BLOCK;
                    run->product(TILE(job / blocks), first, MIN(first + ROW_BLOCK, m), own);
                }
#pragma omp for
                for (int64_t job = 0; job < entries; job++) run->leave(TILE(job / parts), job % parts, own);
                token += count * lanes;
            }
        }
    }
    free(scratch);
    free(starts);
    return status;
}

/* `sums` is [threads][depth][inputs - 1], zeroed. Each thread adds to its own part, so the result is repeatable. */
int paths_gradient(const Call *given, float *sums) {
    Call call = *given;
    const Routines *run = routines_for(&call);
    int64_t n = call.inputs, depth = call.in_mixer.depth;
    if (!run->in_range(&call.in_mixer, n)) return BAD_ORDER;
    int64_t own_size = (depth + 2) * n * STRIP;
    float *scratch = floats(call.threads * own_size + derived_size(&call.in_mixer, n));
    if (!scratch) return NO_MEMORY;
    call.in_mixer.derived = scratch + call.threads * own_size;
    run->derive(&call.in_mixer, n);
#pragma omp parallel for num_threads(call.threads)
    for (int64_t s = 0; s < call.threads; s++)
        for (int64_t token = s * STRIP; token < call.tokens; token += call.threads * STRIP)
            run->differentiate(&call, token, scratch + s * own_size, sums + s * depth * (n - 1));
    free(scratch);
    return OK;
}

/* Copies the float32 values into the zeroed [outputs][inputs] matrix y or, with `gather`, from the matrix x into y. */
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
                    else call->y[place] = ((const float *)call->values)[next++];
                }
    free(starts);
    return status;
}
