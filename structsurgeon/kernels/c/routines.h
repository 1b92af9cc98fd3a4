/* The routines, written once. An instruction set's file defines, and then includes this:
 *
 *   NAME, TARGET                 its table of routines, and the attribute of its functions
 *   WIDTH, REGISTERS             floats in a vector, and vector registers
 *   FIRST_HALVES, SECOND_HALVES  the indices that interleave two vectors
 *
 * and after it `spread`, which puts the next packed values at the set bits of a vector, and `total`, its sum.
 */
#include "call.h"

#define INLINE TARGET static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef int32_t indices __attribute__((vector_size(4 * WIDTH)));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

INLINE vec spread(unsigned bits, const char *values, const int bfloat16);
INLINE float total(vec v);

INLINE float widen(uint16_t bfloat16) {
    return (union { uint32_t bits; float value; }){(uint32_t)bfloat16 << 16}.value;
}

#include "mixing.h"
#include "product.h"

const Routines NAME = {MOST_VECTORS * WIDTH, derive, enter, product, leave, differentiate, count_rows, in_range};
