/* What the fused step shares with its routines. Part of call.h. ../transformer.py packs these.
 * The width, the MLP's width and the head size are multiples of STRIP. */

enum { SILU, GELU_TANH, GELU, RELU };
enum {
    KEYS = 64,       /* that one step of the online softmax takes */
    QUERIES = 48,    /* of one job: whole groups of vectors, with any instruction set */
    FEW_QUERIES = 3, /* up to here each query meets the keys alone */
};

/* RMSNorm, or LayerNorm if it is centred. With no weight, there is no norm. */
typedef struct {
    Floats weight, bias;
    int64_t centred;
    double offset, epsilon; /* the offset is added to the weight */
} Norm;

/* An absent projection has no outputs. Without `key` and `value`, `query` gives all three. */
typedef struct {
    Call query, key, value, output, gate, up, down;
    Norm before_attention, of_queries, of_keys, after_attention, before_mlp, after_mlp;
    int64_t activation, window, rope; /* no window is 0, and no rope is -1 */
    double scale;
} TransformerBlock;

typedef struct {
    int64_t depth, width, heads, key_heads, head_size, causal;
    int64_t post_norm; /* whether the norm after a branch takes the residual sum, and not the branch alone */
    Norm final_norm;
    TransformerBlock blocks[];
} Transformer;

/* A block's cache, as [sequence][key head][room][head size]. The new tokens go after those that it holds. */
typedef struct {
    void *keys, *values;
    int64_t type, room, held;
} KeyValues;

/* Queries of one head in one sequence, which their results overwrite. Query i belongs to key `first + i`. */
typedef struct {
    float *queries;
    const void *keys, *values;
    const uint8_t *mask; /* for each key, if any are padding */
    int64_t stride, first, key_count, size, type, causal, window;
    float scale;
} Head;

SHARED int64_t attention_floats(int64_t size) { return KEYS * size + QUERIES * (2 * size + KEYS); }
