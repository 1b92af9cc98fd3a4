// Loops that do nothing but read bytes, or multiply and add 8-bit integers. limits.py compiles and times them.
#include <stdint.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif

typedef int32_t Vector __attribute__((vector_size(BYTES), aligned(1)));

// Without a dot product, x86 sums in 16 bits, as a kernel may for a few steps on short codes.
#if defined(__AVX512VNNI__)
#define MULTIPLY_ADD(sum, a, b) _mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#elif defined(__AVX512BW__)
#define MULTIPLY_ADD(sum, a, b) _mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)a, (__m512i)b))
#elif defined(__AVXVNNI__)
#define MULTIPLY_ADD(sum, a, b) _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
#elif defined(__AVX2__)
#define MULTIPLY_ADD(sum, a, b) _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)a, (__m256i)b))
#elif defined(__ARM_FEATURE_DOTPROD)
#define MULTIPLY_ADD(sum, a, b) vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b)
#endif

#if defined(__aarch64__)
#define IN_REGISTER "+w"
#else
#define IN_REGISTER "+v"
#endif

enum { CHAINS = 12 };
static volatile int32_t sink;

// Each thread reads its share as several streams at once. Returns the bytes read.
int64_t read_bytes(const Vector *data, int64_t bytes, int64_t streams, int64_t threads) {
    int64_t lines = bytes / 64 / threads / streams - 17, each = 64 / BYTES;  // Streams begin in different cache sets.
#pragma omp parallel for num_threads(threads)
    for (int64_t thread = 0; thread < threads; thread++) {
        Vector sum = {0};
        for (int64_t line = 0; line < lines; line++)
            for (int64_t stream = 0; stream < streams; stream++)
                for (int64_t i = 0; i < each; i++) sum ^= data[((thread * streams + stream) * lines + line) * each + i];
        int32_t total = 0;
        for (int i = 0; i < BYTES / 4; i++) total ^= sum[i];
        sink = total;
    }
    return 64 * lines * streams * threads;
}

// Returns the multiply-adds done, or 0 where the instructions are not known.
int64_t multiply_add(int64_t steps, int64_t threads) {
#ifdef MULTIPLY_ADD
#pragma omp parallel num_threads(threads)
    {
        Vector sums[CHAINS] = {{0}}, a = {sink, 3}, b = {5, sink};
        for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 12
            for (int chain = 0; chain < CHAINS; chain++) {
                __asm__ volatile("" : IN_REGISTER(a));  // The compiler must not reuse a product.
                sums[chain] = (Vector)MULTIPLY_ADD(sums[chain], a, b);
                __asm__ volatile("" : IN_REGISTER(sums[chain]));
            }
        }
    }
    return steps * threads * CHAINS * BYTES;
#else
    return 0;
#endif
}
