/* The entry point for a mixer's backward pass. */
#include "work.h"

typedef struct {
    Work work;
    float *sums;
} Gradient;

static void lay_out(Work *work, Space *space) {
    work->own_floats = (work->call.in_mixer.depth + 2) * work->call.inputs * STRIP;
}

static void differentiate(void *given, int64_t part, int thread) {
    Work *work = given;
    const Call *call = &work->call;
    float *sums = ((Gradient *)work)->sums + part * call->in_mixer.depth * (call->inputs - 1);
    for (int64_t token = part * STRIP; token < call->tokens; token += call->threads * STRIP)
        work->run->differentiate(call, token, own_space(work, thread), sums);
}

static void steps(Work *work) { share(work->call.threads, work->call.threads, differentiate, work); }

/* `sums` is [threads][depth][inputs - 1], zeroed. Each part has its own tokens, so the result is repeatable. */
int paths_gradient(const Call *call, float *sums) {
    return perform(&(Gradient){.sums = sums}.work, call, lay_out, steps);
}
