/* A layer with the packed sparse core or with none, in rounds of at most one tile for each thread. */
#include "work.h"

typedef struct {
    Work work;
    int64_t widest, slots, blocks;
    float *in, *out;
    int64_t token, entries; /* of this round */
    int lanes, parts;
} Tiles;

/* The widest tile that `tokens` fill to more than three quarters, or that holds a few. */
static int lanes_for(int64_t tokens, int most) {
    int lanes = most;
    while (lanes > 1 && (lanes > STRIP ? 4 * tokens <= 3 * lanes : 2 * tokens <= lanes)) lanes /= 2;
    return lanes;
}

static void lay_out(Work *work, Space *space) {
    Tiles *tiles = (Tiles *)work;
    const Call *call = &work->call;
    tiles->widest = lanes_for(call->tokens, work->run->most_lanes);
    tiles->slots = MIN(call->threads, call->tokens / tiles->widest + 1);
    tiles->blocks = call->core ? DIVIDE_UP(call->outputs, ROW_BLOCK) : 0;
    tiles->in = take_floats(space, tiles->slots * tiles->widest * ROUND_UP(call->inputs, STRIP));
    tiles->out = take_floats(space, tiles->slots * tiles->widest * ROUND_UP(call->outputs, STRIP));
    work->own_floats = MAX(ROW_BLOCK * call->inputs + STRIP, call->outputs * STRIP);
}

static Tile tile_in(const Tiles *tiles, int64_t slot) {
    const Call *call = &tiles->work.call;
    float *in = tiles->in + slot * tiles->widest * ROUND_UP(call->inputs, STRIP);
    float *out = tiles->out + slot * tiles->widest * ROUND_UP(call->outputs, STRIP);
    return (Tile){call, tiles->work.starts, tiles->token + slot * tiles->lanes, tiles->lanes, in, out};
}

/* In the first round, threads with nothing to mix count the mask's rows. */
static void enter(void *work, int64_t job, int thread) {
    Tiles *tiles = work;
    if (job >= tiles->entries) {
        count_block(work, job - tiles->entries, thread);
        return;
    }
    Tile tile = tile_in(tiles, job / tiles->parts);
    tiles->work.run->enter_tile(&tile, job % tiles->parts, own_space(work, thread));
}

/* Consecutive jobs go to different tiles, so that a thread tends to keep its own in cache. */
static void multiply(void *work, int64_t job, int thread) {
    Tiles *tiles = work;
    int64_t count = tiles->entries / tiles->parts, first = job / count * ROW_BLOCK;
    Tile tile = tile_in(tiles, job % count);
    tiles->work.run->tile_product(&tile, first, MIN(first + ROW_BLOCK, tile.call->outputs), own_space(work, thread));
}

static void leave(void *work, int64_t job, int thread) {
    Tiles *tiles = work;
    Tile tile = tile_in(tiles, job / tiles->parts);
    tiles->work.run->leave_tile(&tile, job % tiles->parts, own_space(work, thread));
}

static void steps(Work *work) {
    Tiles *tiles = (Tiles *)work;
    const Call *call = &work->call;
    while (tiles->token < call->tokens) {
        int64_t left = call->tokens - tiles->token, counts = tiles->token ? 0 : tiles->blocks;
        tiles->lanes = lanes_for(left, tiles->widest);
        tiles->parts = tiles->lanes < STRIP ? tiles->lanes : tiles->lanes / STRIP;
        int64_t count = MAX(1, MIN(tiles->slots, left / tiles->lanes));
        tiles->entries = count * tiles->parts;
        share(call->threads, tiles->entries + counts, enter, work);
        if (counts && !accumulate_counts(work)) return;
        share(call->threads, count * tiles->blocks, multiply, work);
        share(call->threads, tiles->entries, leave, work);
        tiles->token += count * tiles->lanes;
    }
}

int by_tiles(const Call *call) { return perform(&(Tiles){0}.work, call, lay_out, steps); }
