#ifdef __x86_64__
#include <immintrin.h>

#define NAME WITH_AVX2
#define TARGET __attribute__((target("avx2,fma,bmi,popcnt")))
#define WIDTH 8
#define REGISTERS 16
#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15
#define NARROW_SUMS 1
#define SIGNED_BYTES 1
#include "routines.h"

/* For each mask byte, the packed value that each of its 8 columns takes. A dropped column has its top bit set. */
static _Alignas(32) words EXPAND[256];

__attribute__((constructor)) static void fill_expand(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, taken = 0; bit < 8; bit++) EXPAND[byte][bit] = byte >> bit & 1 ? taken++ : INT32_MIN;
}

INLINE vec spread(unsigned bits, const char *values, const int bfloat16) {
    __m256i index = (__m256i)EXPAND[bits];
    __m256 packed = bfloat16 ? (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((void *)values)), 16)
                             : _mm256_loadu_ps((const float *)values);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(packed, index), _mm256_setzero_ps(), (__m256)index);
}

INLINE float total(vec v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE words widened(const uint8_t *bytes) { return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)bytes)); }

INLINE words repeated(const uint8_t *bytes, const int size) {
    if (size == 8) return (words)_mm256_broadcastq_epi64(_mm_loadl_epi64((void *)bytes));
    return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128((void *)bytes));
}

INLINE octets look_up(octets table, octets nibbles) {
    return (octets)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
}

INLINE uint64_t top_bits(octets bytes) { return (uint32_t)_mm256_movemask_epi8((__m256i)bytes); }

/* maddubs would saturate on two unsigned 8-bit codes. So those are signed, and pass their signs on to `x`. */
INLINE partials add_products(partials partial, words codes, words x, const int width) {
    __m256i a = (__m256i)codes, b = (__m256i)x;
    if (width == 8) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
    return (partials)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16(a, b));
}

INLINE words settled(partials partial) { return (words)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1)); }
#endif
