/* A layer with the trellis core, in batches of tokens. Each job multiplies some tiles by the whole batch. */
#include "work.h"

enum {
    BATCH_BYTES = 3 << 20,    /* of activations, which every job reads again */
    LEAST_BATCH = 4 * BUNDLE, /* tokens that repay the unpacking */
    PANEL_BYTES = 160 << 10,  /* of unpacked tiles, which stay in the second-level cache */
    MOST_PANEL_TILES = 8,
    JOBS_FOR_EACH_THREAD = 4,
    /* Each job costs a little to begin, but a thread that falls behind should not keep the others waiting for long. */
    LEAST_JOB_BYTES = 32768,
    MOST_JOB_BYTES = 262144,
};

typedef struct {
    Work work;
    Layout layout;
    Batch batch;
    int64_t job_tiles;
} Batches;

void lay_out_tiles(const Call *call, Layout *layout, Space *space) {
    layout->coded = call->inputs - call->trellis.tail_columns, layout->padded = ROUND_UP(layout->coded, PADDING);
    layout->ranks = take(space, (DIVIDE_UP(call->outputs, RANK_BLOCK) + 1) * sizeof(layout->ranks[0]));
    layout->hashes = take(space, ROUND_UP(call->inputs, PADDING) * sizeof(uint32_t));
}

static int64_t tiles_for_a_job(const Call *call, const Layout *layout, int64_t form) {
    int64_t tiles = DIVIDE_UP(call->outputs, TILE), bytes = MAX(call->trellis.code_bytes * call->tokens, 1);
    if (form == AS_BYTES) {
        int64_t jobs = ROUND_UP(DIVIDE_UP(bytes, MOST_JOB_BYTES), call->threads);
        return DIVIDE_UP(tiles, MIN(jobs, DIVIDE_UP(bytes, LEAST_JOB_BYTES)));
    }
    int64_t most = MIN(PANEL_BYTES / unpacked_bytes(layout), MOST_PANEL_TILES);
    return MAX(MIN(most, tiles / (JOBS_FOR_EACH_THREAD * call->threads)), 1);
}

static void lay_out(Work *work, Space *space) {
    const Call *call = &work->call;
    Batches *batches = (Batches *)work;
    Layout *layout = &batches->layout;
    Batch *batch = &batches->batch;
    lay_out_tiles(call, layout, space);
    layout->order = take(space, (call->outputs + TILE) * sizeof(int32_t));

    int64_t operands = call->trellis.refined ? 2 : 1, padded = layout->padded;
    batch->form = !call->rounded ? AS_FLOATS : call->tokens * operands <= FEW_OPERANDS ? AS_BYTES : AS_BANDS;
    int64_t token_bytes = batch->form == AS_FLOATS ? 4 * padded : operands * padded / RUN * RUN_BYTES;
    int64_t passes = DIVIDE_UP(call->tokens, MAX(BATCH_BYTES / (token_bytes + sizeof(Summary)), LEAST_BATCH));
    batch->count = batch->form == AS_BYTES ? call->tokens : ROUND_UP(DIVIDE_UP(call->tokens, MAX(passes, 1)), BUNDLE);
    batch->summaries = take(space, batch->count * sizeof(Summary));
    batch->columns = take(space, batch->count * token_bytes);

    batches->job_tiles = tiles_for_a_job(call, layout, batch->form);
    int64_t panel = batch->form == AS_BANDS ? batches->job_tiles * unpacked_bytes(layout) : 0;
    if (batch->form == AS_FLOATS) panel = TILE * (padded + STRIP) * sizeof(float);
    int64_t to_enter = ROUND_UP(call->inputs, PADDING) * (2 + (call->in_mixer.depth ? 2 * STRIP : 0));
    work->own_floats = MAX(MAX(to_enter, call->outputs), (tile_copy_bytes(layout) + panel) / (int64_t)sizeof(float));
}

static void enter(void *given, int64_t job, int thread) {
    Work *work = given;
    Batches *batches = given;
    int64_t first = job * BUNDLE, last = MIN(first + BUNDLE, batches->batch.count);
    work->run->enter_batch(&work->call, &batches->layout, &batches->batch, first, last, own_space(work, thread));
}

static void multiply(void *given, int64_t job, int thread) {
    Work *work = given;
    Batches *batches = given;
    int64_t first = job * batches->job_tiles, last = MIN(first + batches->job_tiles, batches->layout.tiles);
    work->run->batch_product(&work->call, &batches->layout, &batches->batch, first, last, own_space(work, thread));
}

static void leave(void *given, int64_t job, int thread) {
    Work *work = given;
    Batches *batches = given;
    const Batch *batch = &batches->batch;
    for (int64_t t = job * BUNDLE; t < MIN((job + 1) * BUNDLE, batch->count); t++)
        work->run->restore_order(&work->call, &batches->layout, batch->first_token + t, own_space(work, thread));
}

static void steps(Work *work) {
    const Call *call = &work->call;
    Batches *batches = (Batches *)work;
    Layout *layout = &batches->layout;
    Batch *batch = &batches->batch;
    if (!work->run->find_tiles(call, layout)) work->status = BAD_RATES;
    if (work->status != OK || !layout->tiles) return;
    work->run->find_order(call, layout);
    work->run->hash_channels(layout->hashes, call->inputs);
    for (; batch->first_token < call->tokens; batch->first_token += batch->count) {
        batch->count = MIN(batch->count, call->tokens - batch->first_token);
        share(call->threads, DIVIDE_UP(batch->count, BUNDLE), enter, work);
        share(call->threads, DIVIDE_UP(layout->tiles, batches->job_tiles), multiply, work);
        if (!layout->in_order) share(call->threads, DIVIDE_UP(batch->count, BUNDLE), leave, work);
    }
}

int by_batches(const Call *call) { return perform(&(Batches){0}.work, call, lay_out, steps); }
