/* The routines, written once. An instruction set's file defines, and then includes this:
 *
 *   NAME, TARGET                 its table of routines, and the attribute of its functions
 *   WIDTH, REGISTERS             floats in a vector, and vector registers
 *   FIRST_HALVES, SECOND_HALVES  the indices that interleave two vectors
 *   EVENS, ODDS                  the indices that part them again
 *   NARROW_SUMS                  whether `add_products` sums in 16 bits
 *   SIGNED_BYTES                 whether it takes 8-bit codes less 128
 *
 * and after it the functions declared below.
 */
#include "call.h"

#define INLINE TARGET static inline __attribute__((always_inline))
#define ROUTINE TARGET static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef int32_t words __attribute__((vector_size(4 * WIDTH), aligned(1), may_alias));
typedef uint32_t unsigned_words __attribute__((vector_size(4 * WIDTH)));
typedef uint16_t unsigned_halves __attribute__((vector_size(4 * WIDTH)));
typedef uint8_t octets __attribute__((vector_size(4 * WIDTH), aligned(1), may_alias));
typedef uint64_t pairs __attribute__((vector_size(4 * WIDTH)));
#if NARROW_SUMS
typedef int16_t partials __attribute__((vector_size(4 * WIDTH)));
#else
typedef words partials;
#endif
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

/* The next packed values, at the set bits of a vector. */
INLINE vec spread(unsigned bits, const char *values, const int bfloat16);
/* The sum of the lanes. */
INLINE float total(vec v);
/* WIDTH bytes, one to a lane. */
INLINE words widened(const uint8_t *bytes);
/* `size` bytes, 8 or a larger part of a vector, again and again. */
INLINE words repeated(const uint8_t *bytes, const int size);
/* Adds to each lane the products of its four codes of at most `width` bits with its four signed bytes of `x`. */
INLINE partials add_products(partials partial, words codes, words x, const int width);
/* Such sums in 32 bits. */
INLINE words settled(partials partial);
/* For each byte of `nibbles`, that entry of the 16 that `table` repeats. */
INLINE octets look_up(octets table, octets nibbles);
/* Bit k is the highest of byte k. */
INLINE uint64_t top_bits(octets bytes);

#if WIDTH == 4
INLINE uint64_t top_bits(octets bytes) {
    pairs ones = (pairs)(bytes >> 7);
    return ones[0] * 0x0102040810204080u >> 56 | ones[1] * 0x0102040810204080u >> 56 << 8;
}
#endif

INLINE vec as_floats(words v) { return __builtin_convertvector(v, vec); }

#include "floats.h"
#include "tokens.h"
#include "mixing.h"
#include "sparse.h"
#include "codes.h"
#include "activations.h"
#include "token_product.h"
#include "strip_product.h"
#include "butterfly.h"
#include "trellis_codes.h"
#include "trellis_tokens.h"
#include "trellis_streams.h"
#include "trellis_panels.h"
#include "trellis_product.h"
#include "pointwise.h"
#include "attention.h"

const Routines NAME = {
    MOST_VECTORS * WIDTH, read_floats, in_range, derive, differentiate,
    count_rows, enter_tile, tile_product, leave_tile,
    find_blocks, decode, enter_token, token_product, leave_token,
    enter_strip, strip_product, leave_strip,
    hash_channels, butterfly, write_floats,
    find_tiles, find_order, decode_trellis_row, enter_batch, batch_product, restore_order,
    normalize, add_floats, activate, rotate, attend,
};
