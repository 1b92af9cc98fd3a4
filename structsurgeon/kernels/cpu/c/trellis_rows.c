/* The entry points that give the trellis core's rows as floats, and that run its butterfly alone. */
#include "work.h"

enum { JOB_FLOATS = 16384 };

typedef struct {
    Work work;
    Layout layout;
    int mixed, transposed;
} Lines;

static int64_t job_lines(const Call *call) { return DIVIDE_UP(JOB_FLOATS, call->inputs); }

static void lay_out(Work *work, Space *space) {
    Layout *layout = &((Lines *)work)->layout;
    lay_out_tiles(&work->call, layout, space);
    work->own_floats = 2 * ROUND_UP(work->call.inputs, PADDING) + tile_copy_bytes(layout) / sizeof(float);
}

static void decode_lines(void *given, int64_t job, int thread) {
    Work *work = given;
    Lines *lines = given;
    const Call *call = &work->call;
    for (int64_t k = job * job_lines(call), end = MIN(k + job_lines(call), call->tokens); k < end; k++) {
        int64_t row = ((const int64_t *)call->x)[k];
        if (row < 0 || row >= call->outputs) work->status = BAD_ROW;
        else work->run->decode_trellis_row(call, &lines->layout, row, k, lines->mixed, own_space(work, thread));
    }
}

static void decode_steps(Work *work) {
    Lines *lines = (Lines *)work;
    const Call *call = &work->call;
    if (!lines->mixed) work->run->hash_channels(lines->layout.hashes, call->inputs);
    if (!work->run->find_tiles(call, &lines->layout)) work->status = BAD_RATES;
    else share(call->threads, DIVIDE_UP(call->tokens, job_lines(call)), decode_lines, work);
}

int decode_trellis_rows(const Call *call) { return perform(&(Lines){0}.work, call, lay_out, decode_steps); }

/* As `decode_rows`, but without the butterfly and the column scales. */
int decode_codes(const Call *call) { return perform(&(Lines){.mixed = 1}.work, call, lay_out, decode_steps); }

static void mix_lines(void *given, int64_t job, int thread) {
    Work *work = given;
    Lines *lines = given;
    const Call *call = &work->call;
    int64_t n = call->inputs;
    float *x = own_space(work, thread), *spare = x + ROUND_UP(n, PADDING);
    for (int64_t t = job * job_lines(call), end = MIN(t + job_lines(call), call->tokens); t < end; t++) {
        work->run->read_floats(x, call->x, t * n, n, call->type);
        float *mixed = work->run->butterfly(x, spare, lines->layout.hashes, n, lines->transposed);
        work->run->write_floats(call->y, mixed, t * n, n, call->type);
    }
}

static void mix_steps(Work *work) {
    work->run->hash_channels(((Lines *)work)->layout.hashes, work->call.inputs);
    share(work->call.threads, DIVIDE_UP(work->call.tokens, job_lines(&work->call)), mix_lines, work);
}

/* y = butterfly(x), or its transpose, for each token. The call has no core. */
int apply_butterfly(const Call *call, int transposed) {
    return perform(&(Lines){.transposed = transposed}.work, call, lay_out, mix_steps);
}
