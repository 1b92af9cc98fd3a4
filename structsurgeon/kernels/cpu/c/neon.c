/* 64-bit ARM with the dot product instructions. */
#ifdef __aarch64__
#include <arm_neon.h>

#define NAME WITH_NEON
#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define WIDTH 4
#define REGISTERS 32
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#define NARROW_SUMS 0
#define SIGNED_BYTES 1
#include "routines.h"

/* For each four bits of a mask, the bytes that its columns take among float32 values, and among bfloat16 ones. An index
 * out of range gives zero. */
static uint8_t EXPAND[2][16][16];

__attribute__((constructor)) static void fill_expand(void) {
    memset(EXPAND, 255, sizeof(EXPAND));
    for (int bits = 0; bits < 16; bits++)
        for (int lane = 0, taken = 0; lane < 4; taken += bits >> lane++ & 1)
            for (int byte = 0; byte < 4 && bits >> lane & 1; byte++) {
                EXPAND[0][bits][4 * lane + byte] = 4 * taken + byte;
                if (byte >= 2) EXPAND[1][bits][4 * lane + byte] = 2 * taken + byte - 2;
            }
}

INLINE vec spread(unsigned bits, const char *values, const int bfloat16) {
    uint8x16_t packed = bfloat16 ? (uint8x16_t)repeated((const uint8_t *)values, 8) : vld1q_u8((const uint8_t *)values);
    return (vec)vqtbl1q_u8(packed, vld1q_u8(EXPAND[bfloat16][bits]));
}

INLINE float total(vec v) { return vaddvq_f32((float32x4_t)v); }

INLINE words widened(const uint8_t *bytes) {
    uint32_t four;
    memcpy(&four, bytes, 4);
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)))));
}

INLINE words repeated(const uint8_t *bytes, const int size) {
    return (words)vcombine_u8(vld1_u8(bytes), vld1_u8(bytes));
}

INLINE octets look_up(octets table, octets nibbles) {
    return (octets)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}

/* In assembly, since clang before 16 declares the intrinsic only where the whole file may use it. */
INLINE partials add_products(partials partial, words codes, words x, const int width) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(codes), "w"(x));
    return partial;
}

INLINE words settled(partials partial) { return partial; }
#endif
