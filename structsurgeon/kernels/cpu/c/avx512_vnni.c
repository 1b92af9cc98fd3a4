#ifdef __x86_64__
#define NAME WITH_VNNI
#define TARGET __attribute__((target("avx512vnni,avx512f,avx512bw,avx512vl,avx2,fma,bmi,popcnt")))
#define NARROW_SUMS 0
#define SIGNED_BYTES 0
#include "avx512.h"

INLINE partials add_products(partials partial, words codes, words x, const int width) {
    return (words)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)x);
}

INLINE words settled(partials partial) { return partial; }
#endif
