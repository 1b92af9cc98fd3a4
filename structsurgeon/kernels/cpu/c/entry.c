/* The way in: which instruction set, which matmul, and the checks that they share.
 * kernels/reference.py and formats/grouped.py define each step in plain torch. */
#include "work.h"
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum { PLAIN, AVX2, AVX512, VNNI, NEON }; /* INSTRUCTION_SETS in ../library.py */

int supports(int level) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (level == AVX2) return HAS("avx2") && HAS("fma") && HAS("bmi");
    if (level == AVX512) return supports(AVX2) && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl");
    if (level == VNNI) return supports(AVX512) && HAS("avx512vnni");
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
    if (level == NEON) return 1;
#elif defined(__aarch64__) && defined(__linux__)
    if (level == NEON) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
    return level == PLAIN;
}

int is_intel(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("intel");
#else
    return 0;
#endif
}

const Routines *routines_for(int64_t level) {
#ifdef __x86_64__
    if (level) return level == VNNI ? &WITH_VNNI : level == AVX512 ? &WITH_AVX512 : &WITH_AVX2;
#elif defined(__aarch64__)
    if (level) return &WITH_NEON;
#endif
    return &PORTABLE;
}

static void prepare_floats(Work *work, Space *space, Floats *floats, int64_t count) {
    if (floats->type == FLOAT32) return;
    float *copy = take_floats(space, count);
    if (!copy) return;
    work->run->read_floats(copy, floats->at, 0, count, floats->type);
    *floats = (Floats){copy, FLOAT32};
}

static void prepare_mixer(Work *work, Space *space, Mixer *mixer, int64_t width) {
    int series = mixer->kind >= LOWER_SERIES;
    prepare_floats(work, space, &mixer->coefficients, mixer->depth * (series ? 4 : width - 1));
    mixer->derived = take_floats(space, mixer->depth * (series ? 2 * TAPS + 1 : mixer->kind == SOLVE ? width : 0));
    if (mixer->derived) work->run->derive(mixer, width);
}

static void prepare(Work *work, Space *space, LayOut *lay_out) {
    Call *call = &work->call;
    prepare_floats(work, space, &call->bias, call->outputs);
    prepare_floats(work, space, &call->low_bit.column_scales, call->inputs);
    prepare_floats(work, space, &call->trellis.column_scales, call->inputs);
    prepare_mixer(work, space, &call->in_mixer, call->inputs);
    prepare_mixer(work, space, &call->out_mixer, call->outputs);
    int64_t starts = call->core == SPARSE ? call->outputs : DIVIDE_UP(call->outputs, ROW_BLOCK);
    work->starts = take(space, (starts + 1) * sizeof(int64_t));
    lay_out(work, space);
    work->own = take_floats(space, call->threads * ROUND_UP(work->own_floats, STRIP));
}

/* Orders and bit widths are checked on every call, so that damage to them cannot cause a stray read. */
int begin(Work *work, const Call *call, LayOut *lay_out) {
    const Routines *run = work->run = routines_for(call->level);
    if (!run->in_range(&call->in_mixer, call->inputs) || !run->in_range(&call->out_mixer, call->outputs))
        return work->status = BAD_ORDER;
    work->call = *call;
    Space space = {0};
    prepare(work, &space, lay_out);
    if (!(work->memory = allocate(&space))) return work->status = NO_MEMORY;
    prepare(work, &space, lay_out);
    if (call->core == LOW_BIT && !run->find_blocks(call, work->starts)) work->status = BAD_WIDTHS;
    return work->status;
}

int perform(Work *work, const Call *call, LayOut *lay_out, Steps *steps) {
    if (begin(work, call, lay_out) == OK) steps(work);
    free(work->memory);
    return work->status;
}

void count_block(void *given, int64_t block, int thread) {
    Work *work = given;
    int64_t first = block * ROW_BLOCK;
    work->run->count_rows(&work->call, work->starts + 1, first, MIN(first + ROW_BLOCK, work->call.outputs));
}

/* Turns the counts of a sparse core's rows into offsets, unless its mask is damaged. */
int accumulate_counts(Work *work) {
    int64_t *starts = work->starts, m = work->call.outputs, sum = starts[0] = 0, signs = 0;
    for (int64_t i = 1; i <= m; i++) {
        signs |= starts[i];
        starts[i] = sum += starts[i];
    }
    if (signs < 0 || sum != work->call.sparse.kept) work->status = BAD_MASK;
    return work->status == OK;
}

static int64_t outliers_before(const Call *call, int64_t row) {
    int64_t low = 0, high = call->low_bit.outliers;
    if (row == 0 || row == call->outputs) return row ? high : low;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (call->low_bit.positions[middle] < row * call->inputs) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* Describes rows [first, last), unless one of their outliers is out of place. */
int find_rows(Work *work, Rows *rows, int64_t first, int64_t last) {
    const Call *call = &work->call;
    *rows = (Rows){first, last};
    if (call->core != LOW_BIT) return 1;
    rows->codes = call->low_bit.codes + work->starts[first / ROW_BLOCK];
    for (int64_t i = first / ROW_BLOCK * ROW_BLOCK; i < first; i++)
        rows->codes += call->low_bit.widths[i] * DIVIDE_UP(call->inputs, 8);
    rows->first_outlier = outliers_before(call, first), rows->last_outlier = outliers_before(call, last);
    const int32_t *positions = call->low_bit.positions + rows->first_outlier;
    int64_t count = rows->last_outlier - rows->first_outlier;
    int bad = count > 0 && (positions[0] < first * call->inputs || positions[count - 1] >= last * call->inputs);
    for (int64_t k = 1; k < count; k++) bad |= positions[k] <= positions[k - 1];
    if (bad) work->status = BAD_OUTLIERS;
    return !bad;
}

/* y = out_mixer(core(in_mixer(x))) + bias. With no core it is the input mixer alone. */
int structured_linear(const Call *call) {
    if (call->core == TRELLIS) return by_batches(call, 1);
    if (call->core == LOW_BIT) return call->tokens <= FEW_TOKENS ? by_tokens(call) : by_strips(call);
    return call->core == SPARSE && call->tokens >= call->sparse.unpack_from ? by_strips(call) : by_tiles(call);
}

/* Layers that read one input. Neighbours that would mix and quantize it alike do so once. */
int sibling_linears(const Call *calls, int count) {
    int status = OK;
    for (int first = 0, last; first < count && status == OK; first = last) {
        for (last = first + 1; last < count && mixes_alike(calls + first, calls + last);) last++;
        status = last - first > 1 ? by_batches(calls + first, last - first) : structured_linear(calls + first);
    }
    return status;
}
