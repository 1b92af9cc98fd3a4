/* Stands in for the compiler's header: AVX-512 by SIMDe's plain C, and the few intrinsics that SIMDe 0.7 lacks. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define target(features)
#undef KEEP
#define KEEP(vector)

#define BY_LANES(type, value)                                 \
    ({                                                        \
        type lanes __attribute__((vector_size(64)));          \
        for (int i = 0; i < 16; i++) lanes[i] = (value);      \
        lanes;                                                \
    })
#define LANE(type, vector, index) ((union { __typeof__(vector) all; type each[16]; }){vector}.each[index])

#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(v) ((__m512i)BY_LANES(int32_t, LANE(uint8_t, v, i)))
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(v) ((__m512i)BY_LANES(int32_t, LANE(uint16_t, v, i)))
#endif
#ifndef _mm512_maskz_expand_ps
#define _mm512_maskz_expand_ps(bits, v) \
    BY_LANES(float, (bits) >> i & 1 ? (v)[__builtin_popcount((bits) & ((1 << i) - 1))] : 0)
#endif
#ifndef _mm512_reduce_add_ps
#define _mm512_reduce_add_ps(v) ({ float sum = 0; for (int i = 0; i < 16; i++) sum += (v)[i]; sum; })
#endif
#ifndef _mm512_broadcastq_epi64
#define _mm512_broadcastq_epi64(v) _mm512_set1_epi64(LANE(int64_t, v, 0))
#endif
#ifndef _mm256_cvtph_ps
#define _mm256_cvtph_ps(v) ({ __m256 all; for (int i = 0; i < 8; i++) all[i] = LANE(_Float16, v, i); all; })
#endif
#ifndef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#endif

/* SIMDe 0.7 has this one, under an alias with the wrong parameters. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
