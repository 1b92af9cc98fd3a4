/* For any processor: the compiler maps these vectors to NEON or SSE2. */
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define NAME PORTABLE
#define TARGET
#define WIDTH 4
#define REGISTERS 16
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#define NARROW_SUMS 1
#define SIGNED_BYTES 1
#include "routines.h"

INLINE vec spread(unsigned bits, const char *values, const int bfloat16) {
    vec packed = {0};
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
        uint64_t at = count_bits(bits & ((1 << lane) - 1));
        packed[lane] = bfloat16 ? from_bfloat16(((const uint16_t *)values)[at]) : ((const float *)values)[at];
    }
    return (vec)((words)packed & (((words){1, 2, 4, 8} & (int32_t)bits) != 0));
}

INLINE float total(vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }

INLINE words widened(const uint8_t *bytes) { return (words){bytes[0], bytes[1], bytes[2], bytes[3]}; }

INLINE words repeated(const uint8_t *bytes, const int size) {
    uint64_t eight;
    memcpy(&eight, bytes, 8);
    return (words)(pairs){eight, eight};
}

#ifdef __aarch64__
INLINE octets look_up(octets table, octets nibbles) {
    return (octets)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}
#else
/* SSE2 has no byte shuffle. Inlined, these loops would take minutes to compile. */
ROUTINE octets look_up_bytes(octets table, octets nibbles) {
    pairs found = {0};
    UNROLLED for (int i = 0; i < 16; i++) found[i / 8] |= (uint64_t)table[nibbles[i]] << 8 * (i % 8);
    return (octets)found;
}

INLINE octets look_up(octets table, octets nibbles) { return look_up_bytes(table, nibbles); }
#endif

INLINE partials even_bytes(words v) { return (partials)((unsigned_halves)v << 8) >> 8; }

INLINE partials add_products(partials partial, words codes, words x, const int width) {
    partials even = even_bytes(codes) * even_bytes(x), odd = ((partials)codes >> 8) * ((partials)x >> 8);
    return (partials)((unsigned_halves)partial + (unsigned_halves)even + (unsigned_halves)odd); /* It may wrap. */
}

INLINE words settled(partials partial) {
    return ((words)((unsigned_words)partial << 16) >> 16) + ((words)partial >> 16);
}
