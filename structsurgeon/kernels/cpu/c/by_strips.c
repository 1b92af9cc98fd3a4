/* A layer for many tokens, in rounds of strips. Each job unpacks a panel of rows and runs the strips past it. */
#include "work.h"

enum { MOST_STRIPS = 16, JOBS_FOR_EACH_THREAD = 4 };

typedef struct {
    Work work;
    Strip strips[MOST_STRIPS];
    int64_t count, job_strips; /* of this round */
} Strips;

static void lay_out(Work *work, Space *space) {
    const Call *call = &work->call;
    int64_t groups = DIVIDE_UP(call->inputs, GROUP), blocks = call->core == LOW_BIT && call->rounded ? groups : 0;
    int64_t all = DIVIDE_UP(call->tokens, STRIP), rounds = DIVIDE_UP(all, MOST_STRIPS);
    int64_t count = ((Strips *)work)->count = DIVIDE_UP(all, rounds);
    for (int64_t s = 0; s < count; s++) {
        Strip *strip = ((Strips *)work)->strips + s;
        strip->x = take_floats(space, groups * GROUP * STRIP);
        if (call->out_mixer.depth) strip->out = take_floats(space, ROUND_UP(call->outputs, ROW_BLOCK) * STRIP);
        strip->coarse = take(space, blocks * sizeof(Block)), strip->fine = take(space, blocks * sizeof(Block));
        strip->refined = take(space, blocks);
    }
    work->own_floats = MAX(PANEL_FLOATS + count * ROW_BLOCK * STRIP, groups * STRIP);
}

static void enter(void *given, int64_t index, int thread) {
    Work *work = given;
    work->run->enter_strip(&work->call, ((Strips *)work)->strips + index, own_space(work, thread));
}

static void multiply(void *given, int64_t job, int thread) {
    Work *work = given;
    Strips *strips = given;
    int64_t m = work->call.outputs, blocks = DIVIDE_UP(m, ROW_BLOCK), first = job % blocks * ROW_BLOCK;
    int64_t strip = job / blocks * strips->job_strips, count = MIN(strips->job_strips, strips->count - strip);
    Rows rows;
    if (!find_rows(work, &rows, first, MIN(first + ROW_BLOCK, m))) return;
    work->run->strip_product(&work->call, strips->strips + strip, count, &rows, work->starts, own_space(work, thread));
}

static void leave(void *given, int64_t index, int thread) {
    Work *work = given;
    Strip *strip = ((Strips *)work)->strips + index;
    work->run->leave_strip(&work->call, strip->out, strip->first_token);
}

static void steps(Work *work) {
    Strips *strips = (Strips *)work;
    const Call *call = &work->call;
    int64_t blocks = DIVIDE_UP(call->outputs, ROW_BLOCK);
    if (!blocks) return;
    if (call->core == SPARSE) {
        share(call->threads, blocks, count_block, work);
        accumulate_counts(work);
    }
    for (int64_t token = 0; token < call->tokens && work->status == OK; token += strips->count * STRIP) {
        int64_t count = strips->count = MIN(strips->count, DIVIDE_UP(call->tokens - token, STRIP));
        for (int64_t s = 0; s < count; s++) strips->strips[s].first_token = token + s * STRIP;
        /* Where the rows alone give too few jobs, the strips are split too, and a panel is unpacked more than once. */
        strips->job_strips = DIVIDE_UP(count, DIVIDE_UP(JOBS_FOR_EACH_THREAD * call->threads, blocks));
        share(call->threads, count, enter, work);
        share(call->threads, blocks * DIVIDE_UP(count, strips->job_strips), multiply, work);
        if (call->out_mixer.depth && work->status == OK) share(call->threads, count, leave, work);
    }
}

int by_strips(const Call *call) { return perform(&(Strips){0}.work, call, lay_out, steps); }
