/* What AVX-512 is with and without VNNI. */
#include <immintrin.h>

#define WIDTH 16
#define REGISTERS 32
#define FIRST_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SECOND_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#include "routines.h"

INLINE vec spread(unsigned bits, const char *values, const int bfloat16) {
    __m512 packed = bfloat16 ? (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)values)), 16)
                             : _mm512_loadu_ps(values);
    return _mm512_maskz_expand_ps(bits, packed);
}

INLINE float total(vec v) { return _mm512_reduce_add_ps(v); }

INLINE words widened(const uint8_t *bytes) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((void *)bytes)); }

INLINE words repeated(const uint8_t *bytes, const int size) {
    if (size == 8) return (words)_mm512_broadcastq_epi64(_mm_loadl_epi64((void *)bytes));
    if (size == 16) return (words)_mm512_broadcast_i32x4(_mm_loadu_si128((void *)bytes));
    return (words)_mm512_broadcast_i64x4(_mm256_loadu_si256((void *)bytes));
}

INLINE octets look_up(octets table, octets nibbles) {
    return (octets)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}

INLINE uint64_t top_bits(octets bytes) { return _mm512_movepi8_mask((__m512i)bytes); }
