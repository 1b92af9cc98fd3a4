/* For any processor: the compiler maps these vectors to NEON or SSE2. */
#define NAME PORTABLE
#define TARGET
#define WIDTH 4
#define REGISTERS 16
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#include "routines.h"

INLINE vec spread(unsigned bits, const char *values, const int bfloat16) {
    vec packed;
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
        uint64_t at = count_bits(bits & ((1 << lane) - 1));
        packed[lane] = bfloat16 ? widen(((const uint16_t *)values)[at]) : ((const float *)values)[at];
    }
    return (vec)((indices)packed & (((indices){1, 2, 4, 8} & (int32_t)bits) != 0));
}

INLINE float total(vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
