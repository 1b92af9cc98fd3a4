/* The entry points that give a core's rows as floats. */
#include "work.h"

typedef struct {
    Work work;
    int gather;
} Move;

static void lay_out_nothing(Work *work, Space *space) {}

static void move_block(void *given, int64_t block, int thread) {
    Work *work = given;
    const Call *call = &work->call;
    const float *x = call->x, *values = call->sparse.values;
    float *y = call->y;
    int64_t n = call->inputs, row_bytes = DIVIDE_UP(n, 8), gather = ((Move *)work)->gather;
    for (int64_t i = block * ROW_BLOCK; i < MIN((block + 1) * ROW_BLOCK, call->outputs); i++)
        for (int64_t at = 0, next = work->starts[i]; at < row_bytes; at += 8)
            for (uint64_t word = mask_word(call->sparse.mask + i * row_bytes, at, row_bytes); word; word &= word - 1) {
                int64_t place = i * n + 8 * at + __builtin_ctzll(word);
                if (gather) y[next++] = x[place];
                else y[place] = values[next++];
            }
}

static void move_blocks(Work *work) {
    int64_t blocks = DIVIDE_UP(work->call.outputs, ROW_BLOCK);
    share(work->call.threads, blocks, count_block, work);
    if (accumulate_counts(work)) share(work->call.threads, blocks, move_block, work);
}

/* Copies the float32 values into the zeroed [outputs][inputs] matrix y or, with `gather`, from the matrix x into y. */
int move_values(const Call *call, int gather) {
    return perform(&(Move){.gather = gather}.work, call, lay_out_nothing, move_blocks);
}

static void lay_out_a_row(Work *work, Space *space) { work->own_floats = ROUND_UP(work->call.inputs, GROUP); }

/* Consecutive rows are found together. */
static void decode_block(void *given, int64_t block, int thread) {
    Work *work = given;
    const Call *call = &work->call;
    const int64_t *wanted = call->x;
    for (int64_t k = block * ROW_BLOCK, end = MIN(k + ROW_BLOCK, call->tokens), run; k < end; k += run) {
        int64_t first = wanted[k];
        if (first < 0 || first >= call->outputs) {
            work->status = BAD_ROW;
            return;
        }
        for (run = 1; k + run < end && first + run < call->outputs && wanted[k + run] == first + run;) run++;
        Rows rows;
        if (find_rows(work, &rows, first, first + run)) work->run->decode(call, &rows, k, own_space(work, thread));
    }
}

static void decode_blocks(Work *work) {
    share(work->call.threads, DIVIDE_UP(work->call.tokens, ROW_BLOCK), decode_block, work);
}

/* y[k] = row x[k] of the grouped or trellis core, for `tokens` 64-bit indices. */
int decode_rows(const Call *call) {
    return call->core == TRELLIS ? decode_trellis_rows(call) : perform(&(Work){0}, call, lay_out_a_row, decode_blocks);
}
