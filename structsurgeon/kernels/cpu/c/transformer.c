/* The fused step: tokens go through all of a transformer's blocks in one call, in float32 between the matmuls. */
#include "work.h"

enum {
    CHUNK = 48 * BUNDLE, /* the most tokens in one matmul, which bounds the scratch space */
    JOB_TOKENS = 8,
    LEAST_PART = 16 * BUNDLE, /* tokens that repay a thread's own unpacking of the weights */
};

typedef struct {
    int64_t sequences, length, seen; /* Each sequence has `length` new tokens, after `seen` earlier ones. */
    int64_t threads, level, rounded;
    int64_t first_block, last_block;
    float *hidden;            /* [sequence][length][width], which the result overwrites */
    const uint8_t *mask;      /* [sequence][seen + length], or none */
    const KeyValues *caches;  /* for each block, or none */
    const float *ropes[2][2]; /* for each kind, the cosines and the sines as [sequence][length][head size] */
} Step;

typedef struct {
    const Transformer *model;
    const Step *step;
    const Routines *run;
    const TransformerBlock *block;
    KeyValues cache;
    float *queries;       /* [sequence][length][head][head size] */
    int64_t first, count; /* the chunk's tokens */
    float *x, *wide;      /* for the chunk: what enters or leaves a branch, and its inner values */
    const Norm *after, *before;
    float *own;
    int64_t own_floats;
    int status;
} Pass;

static void lay_out(Pass *pass, Space *space) {
    const Transformer *model = pass->model;
    int64_t tokens = pass->step->sequences * pass->step->length, chunk = MIN(tokens, CHUNK), size = model->head_size;
    int64_t wide = (model->heads + 2 * model->key_heads) * size;
    for (const TransformerBlock *block = model->blocks; block < model->blocks + model->depth; block++)
        wide = MAX(wide, block->gate.outputs + block->up.outputs);
    pass->queries = take_floats(space, tokens * model->heads * size);
    pass->x = take_floats(space, chunk * model->width), pass->wide = take_floats(space, chunk * wide);
    int64_t cached = pass->step->caches ? 0 : tokens * model->key_heads * size;
    pass->cache = (KeyValues){.type = FLOAT32, .room = pass->step->length};
    pass->cache.keys = take_floats(space, cached), pass->cache.values = take_floats(space, cached);
    pass->own_floats = MAX(2 * model->width, attention_floats(size));
    pass->own = take_floats(space, pass->step->threads * pass->own_floats);
}

static void for_tokens(Pass *pass, Job *job) {
    share(pass->step->threads, DIVIDE_UP(pass->count, JOB_TOKENS), job, pass);
}

static int64_t tokens_in(const Pass *pass, int64_t job) { return MIN(JOB_TOKENS, pass->count - job * JOB_TOKENS); }

/* The chunk through `count` projections that read `x`. Their outputs follow one another in `y`. */
static void project(Pass *pass, const Call *projections, int count, const float *x, float *y) {
    Call calls[MOST_SIBLINGS];
    int used = 0;
    for (const Call *each = projections; each < projections + count; y += pass->count * each++->outputs) {
        if (!each->outputs) continue;
        Call *call = memcpy(calls + used++, each, sizeof(Call));
        call->tokens = pass->count, call->type = FLOAT32, call->x = x, call->y = y;
        call->threads = pass->step->threads, call->level = pass->step->level, call->rounded = pass->step->rounded;
    }
    if (pass->status == OK) pass->status = sibling_linears(calls, used);
}

static void cross_tokens(void *given, int64_t job, int thread) {
    Pass *pass = given;
    const Routines *run = pass->run;
    int64_t width = pass->model->width, count = tokens_in(pass, job), post_norm = pass->model->post_norm;
    float *x = pass->x + job * JOB_TOKENS * width, *own = pass->own + thread * pass->own_floats;
    float *hidden = pass->step->hidden + (pass->first + job * JOB_TOKENS) * width;
    if (pass->after) {
        if (pass->after->weight.at && !post_norm) run->normalize(pass->after, x, x, count, width, own);
        run->add_floats(hidden, x, count * width);
        if (pass->after->weight.at && post_norm) run->normalize(pass->after, hidden, hidden, count, width, own);
    }
    if (pass->before && pass->before->weight.at) run->normalize(pass->before, x, hidden, count, width, own);
}

/* Adds the branch in x to the residual stream if `after` is given, and returns the input of the next branch. */
static const float *cross(Pass *pass, const Norm *after, const Norm *before) {
    pass->after = after, pass->before = before;
    for_tokens(pass, cross_tokens);
    return before && before->weight.at ? pass->x : pass->step->hidden + pass->first * pass->model->width;
}

/* Gives the queries and keys their norm and RoPE, and puts them and the values where attention reads them. */
static void place_heads(void *given, int64_t job, int thread) {
    Pass *pass = given;
    const TransformerBlock *block = pass->block;
    const KeyValues *cache = &pass->cache;
    const Routines *run = pass->run;
    int64_t heads = pass->model->heads, key_heads = pass->model->key_heads, size = pass->model->head_size;
    int64_t wide = heads * size, narrow = key_heads * size, length = pass->step->length, apart = block->key.outputs;
    float *own = pass->own + thread * pass->own_floats;
    for (int64_t t = job * JOB_TOKENS; t < job * JOB_TOKENS + tokens_in(pass, job); t++) {
        int64_t token = pass->first + t;
        float *query = pass->wide + t * block->query.outputs;
        float *key = apart ? pass->wide + pass->count * wide + t * narrow : query + wide;
        float *value = key + (apart ? pass->count * narrow : narrow);
        if (block->of_queries.weight.at) run->normalize(&block->of_queries, query, query, heads, size, own);
        if (block->of_keys.weight.at) run->normalize(&block->of_keys, key, key, key_heads, size, own);
        if (block->rope >= 0) {
            const float *const *rope = pass->step->ropes[block->rope];
            run->rotate(query, heads, size, rope[0] + token * size, rope[1] + token * size);
            run->rotate(key, key_heads, size, rope[0] + token * size, rope[1] + token * size);
        }
        memcpy(pass->queries + token * wide, query, wide * sizeof(float));
        for (int64_t head = 0; head < key_heads; head++) {
            int64_t at = ((token / length * key_heads + head) * cache->room + cache->held + token % length) * size;
            run->write_floats(cache->keys, key + head * size, at, size, cache->type);
            run->write_floats(cache->values, value + head * size, at, size, cache->type);
        }
    }
}

static void attend_head(void *given, int64_t job, int thread) {
    Pass *pass = given;
    const Transformer *model = pass->model;
    const Step *step = pass->step;
    const KeyValues *cache = &pass->cache;
    int64_t parts = DIVIDE_UP(step->length, QUERIES), size = model->head_size, heads = model->heads;
    int64_t first = job % parts * QUERIES, index = job / parts % heads, sequence = job / parts / heads;
    int64_t key_head = sequence * model->key_heads + index / (heads / model->key_heads);
    int64_t offset = key_head * cache->room * size * (cache->type == FLOAT32 ? 4 : 2);
    Head head = {
        .queries = pass->queries + (sequence * step->length * heads + index) * size,
        .keys = (const char *)cache->keys + offset,
        .values = (const char *)cache->values + offset,
        .mask = step->mask ? step->mask + sequence * (step->seen + step->length) + step->seen - cache->held : NULL,
        .stride = heads * size,
        .first = cache->held,
        .key_count = cache->held + step->length,
        .size = size,
        .type = cache->type,
        .causal = model->causal,
        .window = pass->block->window,
        .scale = pass->block->scale,
    };
    pass->run->attend(&head, first, MIN(first + QUERIES, step->length), pass->own + thread * pass->own_floats);
}

static void activate_tokens(void *given, int64_t job, int thread) {
    Pass *pass = given;
    const TransformerBlock *block = pass->block;
    float *gate = pass->wide + job * JOB_TOKENS * block->up.outputs, *up = gate + pass->count * block->gate.outputs;
    int64_t count = tokens_in(pass, job) * block->up.outputs;
    pass->run->activate(up, block->gate.outputs ? gate : NULL, count, block->activation);
}

static void before_attention(Pass *pass) {
    project(pass, &pass->block->query, 3, cross(pass, NULL, &pass->block->before_attention), pass->wide);
    for_tokens(pass, place_heads);
}

static void after_attention(Pass *pass) {
    const TransformerBlock *block = pass->block;
    project(pass, &block->output, 1, pass->queries + pass->first * block->output.inputs, pass->x);
    project(pass, &block->gate, 2, cross(pass, &block->after_attention, &block->before_mlp), pass->wide);
    for_tokens(pass, activate_tokens);
    project(pass, &block->down, 1, pass->wide + pass->count * block->gate.outputs, pass->x);
    cross(pass, &block->after_mlp, NULL);
}

static void finish(Pass *pass) {
    int64_t width = pass->model->width;
    const float *result = cross(pass, NULL, &pass->model->final_norm);
    memmove(pass->step->hidden + pass->first * width, result, pass->count * width * sizeof(float));
}

static void for_chunks(Pass *pass, void (*stage)(Pass *)) {
    int64_t tokens = pass->step->sequences * pass->step->length;
    int64_t even = ROUND_UP(DIVIDE_UP(tokens, DIVIDE_UP(tokens, CHUNK)), BUNDLE);
    for (pass->first = 0; pass->first < tokens; pass->first += even) {
        pass->count = MIN(even, tokens - pass->first);
        stage(pass);
    }
}

static int run_pass(const Step *step, const Transformer *model) {
    Pass pass = {model, step, routines_for(step->level)};
    Space space = {0};
    lay_out(&pass, &space);
    char *memory = allocate(&space);
    if (!memory) return NO_MEMORY;
    lay_out(&pass, &space);
    for (int64_t at = step->first_block; at < step->last_block && pass.status == OK; at++) {
        pass.block = model->blocks + at;
        if (step->caches) pass.cache = step->caches[at];
        for_chunks(&pass, before_attention);
        share(step->threads, step->sequences * model->heads * DIVIDE_UP(step->length, QUERIES), attend_head, &pass);
        for_chunks(&pass, after_attention);
    }
    if (step->last_block == model->depth) for_chunks(&pass, finish);
    free(memory);
    return pass.status;
}

typedef struct {
    const Step *step;
    const Transformer *model;
    int64_t count;
    atomic_int status;
} Parts;

static void run_part(void *given, int64_t job, int thread) {
    Parts *parts = given;
    Step step = *parts->step;
    int64_t first = step.sequences * job / parts->count, token = first * step.length;
    step.sequences = step.sequences * (job + 1) / parts->count - first, step.threads = 1;
    step.hidden += token * parts->model->width;
    if (step.mask) step.mask += token;
    for (int k = 0; k < 4; k++)
        if (step.ropes[k / 2][k % 2]) step.ropes[k / 2][k % 2] += token * parts->model->head_size;
    int status = run_pass(&step, parts->model);
    if (status != OK) parts->status = status;
}

/* Of a large batch with no cache, each thread takes whole sequences. Then none waits, or reads what another wrote. */
int run_transformer(const Step *step, const Transformer *model) {
    int64_t sequences = step->sequences, tokens = sequences * step->length, threads = step->threads;
    int is_even = sequences % threads == 0 || sequences >= 8 * threads;
    if (step->caches || !is_even || tokens < threads * LEAST_PART) return run_pass(step, model);
    Parts parts = {step, model, MIN(ROUND_UP(DIVIDE_UP(tokens, CHUNK), threads), sequences), OK};
    share(threads, parts.count, run_part, &parts);
    return parts.status;
}
