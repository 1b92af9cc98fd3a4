/* What the trellis core's entry points share with its routines. Part of call.h. */

enum {
    TILE = 16,            /* rows in one bit stream */
    RATES = 17,           /* a rate, in half bits, is below this */
    MOST_TAIL = 8,        /* columns that are stored in float16 */
    RANK_BLOCK = 1024,    /* rows between two running counts of each rate */
    PADDING = 64,         /* columns: the bytes of the longest vector */
    RUN = 32,             /* columns whose products may be summed in 16 bits */
    RUN_BYTES = 44,       /* what an operand takes for each run, at most */
    BUNDLE = 12,          /* tokens that one job mixes: whole bands, with any instruction set */
    FEW_OPERANDS = 4,     /* of all tokens. Up to here a tile is multiplied as it is decoded, and not unpacked */
    UNPACKED_HEAD = 1024, /* bytes of an unpacked tile before its levels */
};

/* Where the tiles and their rows lie. Each call derives it from the rates. */
typedef struct {
    int64_t coded, padded; /* the columns before the tail, and as many rounded up to PADDING */
    int64_t tiles;
    int64_t first_tiles[RATES], first_bytes[RATES]; /* of each rate; the highest comes first */
    int32_t (*ranks)[RATES];                        /* for each RANK_BLOCK, and the end: each rate's earlier rows */
    int32_t *order;                                 /* the row at each place of the tiles, with TILE to spare */
    int in_order;                                   /* whether each row's place is its index */
    uint32_t *hashes;                               /* for each channel, the butterfly's signs */
} Layout;

/* A token after the butterfly, but for its coded columns. Those are scale * (codes + FINER * fine codes). */
typedef struct {
    float scale, sums[2]; /* of the codes, and of the fine codes */
    float tail[MOST_TAIL];
} Summary;

/* How a batch holds the coded columns. An operand is the codes or, if a tile is refined, the fine codes. */
enum {
    AS_FLOATS, /* [token][padded] */
    AS_BYTES,  /* [token][operand][padded] */
    AS_BANDS,  /* [band][operand][run] of trellis_tokens.h's `Run` */
};

/* The tokens that are multiplied in one pass over the weights. */
typedef struct {
    int64_t first_token, count, form, operands;
    Summary *summaries;
    void *columns;
} Batch;

/* The bytes of a tile that is copied so that vectors may overhang it, and of one that is unpacked. */
SHARED int64_t tile_copy_bytes(const Layout *layout) { return TILE * layout->padded + 2 * PADDING; }
SHARED int64_t unpacked_bytes(const Layout *layout) { return (TILE + 1) * layout->padded + UNPACKED_HEAD; }
