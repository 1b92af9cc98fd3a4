#ifdef __x86_64__
#define NAME WITH_AVX512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma,bmi,popcnt")))
#define NARROW_SUMS 1
#define SIGNED_BYTES 1
#include "avx512.h"

/* maddubs would saturate on two unsigned 8-bit codes. So those are signed, and pass their signs on to `x`. */
INLINE partials add_products(partials partial, words codes, words x, const int width) {
    __m512i a = (__m512i)codes, b = (__m512i)x;
    if (width == 8) {
        b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), _mm512_setzero_si512(), b);
        a = _mm512_abs_epi8(a);
    }
    return (partials)_mm512_add_epi16((__m512i)partial, _mm512_maddubs_epi16(a, b));
}

INLINE words settled(partials partial) { return (words)_mm512_madd_epi16((__m512i)partial, _mm512_set1_epi16(1)); }
#endif
