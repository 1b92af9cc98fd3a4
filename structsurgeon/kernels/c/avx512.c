#ifdef __x86_64__
#include <immintrin.h>

#define NAME WITH_AVX512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma,bmi,popcnt")))
#define WIDTH 16
#define REGISTERS 32
#define FIRST_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SECOND_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#include "routines.h"

INLINE vec spread(unsigned bits, const char *values, const int bfloat16) {
    __m512 packed = bfloat16 ? (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)values)), 16)
                             : _mm512_loadu_ps(values);
    return _mm512_maskz_expand_ps(bits, packed);
}

INLINE float total(vec v) { return _mm512_reduce_add_ps(v); }
#endif
