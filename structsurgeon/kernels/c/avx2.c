#ifdef __x86_64__
#include <immintrin.h>

#define NAME WITH_AVX2
#define TARGET __attribute__((target("avx2,fma,bmi,popcnt")))
#define WIDTH 8
#define REGISTERS 16
#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#include "routines.h"

/* For each mask byte, the packed value that each of its 8 columns takes. A dropped column has its top bit set. */
static indices EXPAND[256];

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
#endif
