/* A layer with the grouped core, for up to FEW_TOKENS: the time goes into reading the codes, once. */
#include "work.h"

/* Each job costs a little to begin, but a thread that falls behind should not keep the others waiting for long. */
enum { LEAST_JOB_BYTES = 32768, MOST_JOB_BYTES = 131072 };

typedef struct {
    Work work;
    Token tokens[FEW_TOKENS];
    int64_t job_rows;
} Tokens;

static void lay_out(Work *work, Space *space) {
    int64_t columns = ROUND_UP(work->call.inputs, GROUP), groups = ROUND_UP(columns / GROUP, STRIP);
    for (int64_t t = 0; t < work->call.tokens; t++) {
        Token *token = ((Tokens *)work)->tokens + t;
        token->x = take_floats(space, columns), token->out = take_floats(space, work->call.outputs);
        token->codes = take(space, columns), token->fine_codes = take(space, columns);
        token->steps = take_floats(space, groups);
        token->sums = take_floats(space, groups), token->refined = take(space, groups * sizeof(int32_t));
    }
    work->own_floats = MAX(columns, FEW_TOKENS * groups);
}

static void enter(void *given, int64_t index, int thread) {
    Work *work = given;
    work->run->enter_token(&work->call, ((Tokens *)work)->tokens + index, index, own_space(work, thread));
}

static void multiply(void *given, int64_t job, int thread) {
    Work *work = given;
    Tokens *tokens = given;
    Rows rows;
    if (find_rows(work, &rows, job * tokens->job_rows, MIN((job + 1) * tokens->job_rows, work->call.outputs)))
        work->run->token_product(&work->call, tokens->tokens, &rows, own_space(work, thread));
}

static void leave(void *given, int64_t index, int thread) {
    Work *work = given;
    float *out = ((Tokens *)work)->tokens[index].out;
    prefetch(out, work->call.outputs * sizeof(float)); /* from the other cores */
    work->run->leave_token(&work->call, out, index);
}

static void steps(Work *work) {
    const Call *call = &work->call;
    int64_t bytes = call->low_bit.code_bytes * call->tokens;
    if (!bytes) return;
    int64_t jobs = MIN(ROUND_UP(DIVIDE_UP(bytes, MOST_JOB_BYTES), call->threads), DIVIDE_UP(bytes, LEAST_JOB_BYTES));
    int64_t rows = ((Tokens *)work)->job_rows = ROUND_UP(DIVIDE_UP(call->outputs, jobs), STRIP);
    share(call->in_mixer.depth ? call->threads : 1, call->tokens, enter, work);
    share(call->threads, DIVIDE_UP(call->outputs, rows), multiply, work);
    if (call->out_mixer.depth && work->status == OK) share(call->threads, call->tokens, leave, work);
}

int by_tokens(const Call *call) { return perform(&(Tokens){0}.work, call, lay_out, steps); }
