/* Layers with the trellis core, in batches of tokens. Each job multiplies some tiles by the whole batch. */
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
    int64_t job_tiles, jobs;
} Batches;

/* Layers that mix one input alike. The batch of the first serves them all. */
typedef struct {
    Batches layers[MOST_SIBLINGS];
    int count;
} Siblings;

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
    return MAX(MIN(most, tiles / (JOBS_FOR_EACH_THREAD * call->threads)) / 2, 1) * 2; /* They may go in pairs. */
}

static void lay_out(Work *work, Space *space) {
    const Call *call = &work->call;
    Batches *batches = (Batches *)work;
    Layout *layout = &batches->layout;
    Batch *batch = &batches->batch;
    lay_out_tiles(call, layout, space);
    layout->order = take(space, (call->outputs + TILE) * sizeof(int32_t));

    int64_t operands = batch->operands, padded = layout->padded;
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
    Batches *layer = ((Siblings *)given)->layers;
    const Batch *batch = &layer->batch;
    while (job >= layer->jobs) job -= layer++->jobs;
    Work *work = &layer->work;
    int64_t first = job * layer->job_tiles, last = MIN(first + layer->job_tiles, layer->layout.tiles);
    work->run->batch_product(&work->call, &layer->layout, batch, first, last, own_space(work, thread));
}

static void leave(void *given, int64_t job, int thread) {
    Siblings *siblings = given;
    const Batch *batch = &siblings->layers->batch;
    for (Batches *layer = siblings->layers; layer < siblings->layers + siblings->count; layer++) {
        Work *work = &layer->work;
        for (int64_t t = job * BUNDLE; !layer->layout.in_order && t < MIN((job + 1) * BUNDLE, batch->count); t++)
            work->run->restore_order(&work->call, &layer->layout, batch->first_token + t, own_space(work, thread));
    }
}

static int begin_layer(Batches *layer, const Call *call, int64_t operands) {
    Work *work = &layer->work;
    layer->batch.operands = operands;
    if (begin(work, call, lay_out) != OK) return work->status;
    if (!work->run->find_tiles(call, &layer->layout)) return BAD_RATES;
    work->run->find_order(call, &layer->layout);
    layer->jobs = layer->layout.tiles ? DIVIDE_UP(layer->layout.tiles, layer->job_tiles) : 0;
    return OK;
}

static void steps(Siblings *siblings) {
    Batches *first = siblings->layers;
    const Call *call = &first->work.call;
    Batch *batch = &first->batch;
    int64_t jobs = 0, in_order = 1;
    for (int k = 0; k < siblings->count; k++) jobs += first[k].jobs, in_order &= first[k].layout.in_order;
    first->work.run->hash_channels(first->layout.hashes, call->inputs);
    for (; jobs && batch->first_token < call->tokens; batch->first_token += batch->count) {
        batch->count = MIN(batch->count, call->tokens - batch->first_token);
        share(call->threads, DIVIDE_UP(batch->count, BUNDLE), enter, first);
        share(call->threads, jobs, multiply, siblings);
        if (!in_order) share(call->threads, DIVIDE_UP(batch->count, BUNDLE), leave, siblings);
    }
}

int mixes_alike(const Call *a, const Call *b) {
    const Floats *first = &a->trellis.column_scales, *second = &b->trellis.column_scales;
    return a->core == TRELLIS && b->core == TRELLIS && !a->in_mixer.depth && !b->in_mixer.depth &&
           a->trellis.tail_columns == b->trellis.tail_columns && first->type == second->type &&
           !memcmp(first->at, second->at, a->inputs * (first->type == FLOAT32 ? 4 : 2));
}

int by_batches(const Call *calls, int count) {
    Siblings siblings = {.count = count};
    int status = OK, refined = 0;
    for (int k = 0; k < count; k++) refined |= calls[k].trellis.refined != 0;
    for (int k = 0; k < count && status == OK; k++) status = begin_layer(siblings.layers + k, calls + k, 1 + refined);
    if (status == OK) steps(&siblings);
    for (int k = 0; k < count; k++) free(siblings.layers[k].work.memory);
    return status;
}
