/* A seeded fuzzer of the trellis core's kernels: shapes, rates, token counts, types, threads and damage.
 *
 * Every array is an allocation of its exact size, so AddressSanitizer sees a stray access. A layer that is valid must
 * agree with the plain decoder here, and any other must be refused. Every instruction set that runs is tried:
 *
 *   C=structsurgeon/kernels/cpu/c
 *   cc -O1 -fsanitize=address,undefined -Wno-psabi -I$C $C/[a-z]*.c tests/kernels/fuzz_trellis.c -pthread -lm -o fuzz
 *   ./fuzz FIRST_SEED CASES
 */
#include <stdio.h>

#include "call.h"

int supports(int level), structured_linear(const Call *), decode_rows(const Call *), decode_codes(const Call *);
int apply_butterfly(const Call *, int transposed);

static const int KNOWN_RATES[] = {16, 12, 10, 9, 8, 7, 6, 5, 4, 3, 2};
static uint64_t seed, state;
static void *allocations[32];
static int allocated;

static int64_t below(int64_t limit) {
    uint64_t z = state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u, z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return (z ^ z >> 31) % limit;
}

static double uniform(void) { return below(2001) / 1000.0 - 1; }
static void *array(int64_t bytes) { return allocations[allocated++] = calloc(bytes, 1); }

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "Seed %llu: %s\n", (unsigned long long)seed, what);
    exit(1);
}

static double number_at(const void *from, int64_t i, int64_t type) {
    if (type == FLOAT32) return ((const float *)from)[i];
    int half = ((const uint16_t *)from)[i];
    int exponent = half >> 10 & 31, digits = (exponent ? 1024 : 0) + (half & 1023);
    if (type == FLOAT16) return ldexp(half & 0x8000 ? -digits : digits, MAX(exponent, 1) - 25);
    return (union { uint32_t bits; float value; }){(uint32_t)half << 16}.value;
}

/* Numbers of either sign, between 1/8 and 2 in size. */
static void *random_numbers(int64_t count, int64_t type) {
    void *numbers = array(count * (type == FLOAT32 ? 4 : 2));
    for (int64_t i = 0; i < count; i++) {
        uint32_t sign = below(2), exponent = below(4), digits = below(1 << 23);
        if (type == FLOAT32) ((uint32_t *)numbers)[i] = sign << 31 | (124 + exponent) << 23 | digits;
        else if (type == BFLOAT16) ((uint16_t *)numbers)[i] = sign << 15 | (124 + exponent) << 7 | digits >> 16;
        else ((uint16_t *)numbers)[i] = sign << 15 | (12 + exponent) << 10 | digits >> 13;
    }
    return numbers;
}

static void plain_butterfly(double *x, int64_t n) {
    double *in = malloc(n * sizeof(double));
    for (int stage = 0; 1 << stage < n; stage++) {
        for (int64_t i = 0; i < n; i++) {
            uint32_t h = (uint32_t)(i + 1) * 0x9E3779B1u;
            h ^= h >> 16, h *= 0x85EBCA6Bu, h ^= h >> 13, h *= 0xC2B2AE35u, h ^= h >> 16;
            in[i] = h >> (31 - stage) & 1 ? -x[i] : x[i];
        }
        if (n & 1) x[0] = in[n - 1];
        for (int64_t i = 0; i < n / 2; i++) {
            x[n % 2 + 2 * i] = (in[i] + in[i + n / 2]) / sqrt(2);
            x[n % 2 + 2 * i + 1] = (in[i] - in[i + n / 2]) / sqrt(2);
        }
    }
    free(in);
}

/* The matrix that multiplies the butterfly's output, a bit at a time. NULL if the layer is not valid. */
static double *plain_codes(const Call *call) {
    const Trellis *core = &call->trellis;
    int64_t n = call->inputs, m = n - core->tail_columns, placed = 0, start = 0, *order = array(call->outputs * 8);
    for (int k = 0; k < 11; k++)
        for (int64_t row = 0; row < call->outputs; row++)
            if (core->rates[row] == KNOWN_RATES[k]) order[placed++] = row;
    if (placed < call->outputs) return NULL;
    double *matrix = array(call->outputs * n * sizeof(double));
    for (int64_t first = 0; first < call->outputs; first += 16) {
        int q = core->rates[order[first]], second = q == 4 ? 2 : q < 7 ? 3 : 4, third = q < 7 ? 6 : 8;
        int64_t height = MIN(16, call->outputs - first);
        if (core->rates[order[first + height - 1]] != q || start + q * m > core->code_bytes) return NULL;
        const uint8_t *tables = core->tables + 48 * q;
        for (uint32_t j = 0, w = 0; j < m; j++)
            for (int i = 0, bit = 0; i < 16; i++) {
                for (; bit < (i + 1) * q / 2; bit++)
                    w = w << 1 | (core->codes[start + bit / 8 * m + j] >> (7 - bit % 8) & 1);
                int level = tables[w & 15] + tables[16 + (w >> second & 15)] + tables[32 + (w >> third & 15)];
                if (i < height) matrix[order[first + i] * n + j] = level - (q > 10 ? 127.5 : 63.5);
            }
        start += q * m;
    }
    for (int64_t row = 0; row < call->outputs; row++) {
        for (int64_t k = 0; k < n - m; k++) matrix[row * n + m + k] = number_at(core->tail, row * (n - m) + k, FLOAT16);
        for (int64_t j = 0; j < n; j++)
            matrix[row * n + j] *= ldexp(8 + core->scales[row] % 8, core->scales[row] / 8 - 27);
    }
    return start == core->code_bytes ? matrix : NULL;
}

static uint8_t *random_tables(void) {
    uint8_t *tables = array(17 * 48);
    for (int q = 2, extreme = !below(4); q < 16; q++)
        for (int i = 0; i < 48; i++) {
            int most = q > 10 ? 85 : i < 16 ? 43 : 42;
            tables[48 * q + i] = extreme ? most * below(2) : below(most + 1);
        }
    for (int i = 0; i < 16; i++) tables[48 * 16 + i] = i, tables[48 * 16 + 16 + i] = 16 * i;
    return tables;
}

static Call random_layer(void) {
    int shape = below(20);
    int64_t rows = 1 + below(shape == 0 ? 2500 : shape == 1 ? 20 : 100), bytes = 0, type = below(3);
    int64_t m = below(4) ? 1 + below(shape == 0 ? 20 : shape == 1 ? 2500 : 140) : 32 * (1 + below(3));
    int64_t tail = below(2) * below(9);
    uint8_t *rates = array(rows), *scales = array(rows);
    for (int64_t row = 0, k = below(11); row < rows; row++) {
        if (row % 16 == 0) k += below(below(2) ? 1 : MIN(4, 11 - k)), bytes += KNOWN_RATES[k] * m;
        rates[row] = KNOWN_RATES[k], scales[row] = 144 + below(16);
    }
    for (int64_t row = below(5) ? rows - 1 : 0; row > 0; row--) {
        int64_t other = below(row + 1), rate = rates[row];
        rates[row] = rates[other], rates[other] = rate;
    }
    int damage = below(16);
    if (damage == 0) rates[below(rows)] = below(256);
    if (damage == 1) rates[below(rows)] = KNOWN_RATES[below(11)];
    if (damage == 2) bytes = below(2) ? below(2 * bytes) : bytes + 2 * below(2) - 1;
    uint8_t *codes = array(bytes);
    for (int64_t i = 0, stuck = 255 * below(2); i < bytes; i++)
        codes[i] = damage == 3 && below(50) ? stuck : below(256);
    Trellis core = {bytes, tail, 0, codes, rates, scales, random_numbers(rows * tail, FLOAT16), random_tables()};
    core.refined = below(2) * (1 + below(16));
    core.column_scales = (Floats){random_numbers(m + tail, type), type};
    Call call = {.threads = 1 + below(3), .rounded = below(4) > 0, .inputs = m + tail, .outputs = rows};
    call.core = TRELLIS, call.trellis = core, call.type = below(3);
    if (below(2)) call.bias = (Floats){random_numbers(rows, type), type};
    return call;
}

/* One bidiagonal factor, along the channels in reverse. */
static Mixer random_mixer(int64_t n) {
    uint16_t *order = array(2 * n);
    float *coefficients = array(4 * (n - 1));
    for (int64_t i = 0; i < n; i++) order[i] = n - 1 - i;
    for (int64_t i = 0; i + 1 < n; i++) coefficients[i] = uniform() / 2;
    return (Mixer){PRODUCT, 1, order, {coefficients, FLOAT32}};
}

static double last_digit(int64_t type) { return type == FLOAT32 ? 1e-6 : type == FLOAT16 ? 1e-3 : 8e-3; }

static void check_matmul(Call call, const double *matrix) {
    int64_t n = call.inputs, m = n - call.trellis.tail_columns;
    call.tokens = below(below(2) ? 8 : 40), call.x = random_numbers(call.tokens * n, call.type);
    call.y = array(call.tokens * call.outputs * (call.type == FLOAT32 ? 4 : 2));
    if (!below(3)) call.in_mixer = random_mixer(n);
    require(structured_linear(&call) == (matrix ? OK : BAD_RATES), "the status of a matmul");
    double *z = array(n * sizeof(double));
    for (int64_t t = 0; matrix && t < call.tokens; t++) {
        double most = 0, all = 0;
        for (int64_t j = 0; j < n; j++) {
            z[j] = number_at(call.x, t * n + j, call.type);
            if (call.in_mixer.depth && j)
                z[j] += call.in_mixer.coefficients.at[n - 1 - j] * number_at(call.x, t * n + j - 1, call.type);
            z[j] *= number_at(call.trellis.column_scales.at, j, call.trellis.column_scales.type);
        }
        plain_butterfly(z, n);
        for (int64_t j = 0; j < n; j++) all = MAX(all, fabs(z[j])), most = j < m ? all : most;
        for (int64_t row = 0; row < call.outputs; row++) {
            int refined = call.trellis.refined && call.trellis.rates[row] >= call.trellis.refined;
            double missed = !call.rounded ? 0 : most / 254 / (refined ? 254 : 1);
            double sum = call.bias.at ? number_at(call.bias.at, row, call.bias.type) : 0, squares = 0;
            for (int64_t j = 0; j < n; j++) sum += matrix[row * n + j] * z[j], squares += pow(matrix[row * n + j], 2);
            double allowed = sqrt(squares) * (5 * missed + 1e-5 * all) + 1e-5 * (1 + all);
            allowed += fabs(sum) * last_digit(call.type);
            require(fabs(number_at(call.y, t * call.outputs + row, call.type) - sum) <= allowed, "a matmul's output");
        }
    }
}

static void check_rows(Call call, const double *matrix) {
    int64_t n = call.inputs, count = 1 + below(20), *rows = array(count * 8), stray = !below(10);
    for (int64_t k = 0; k < count; k++) rows[k] = below(call.outputs);
    if (stray) rows[below(count)] = below(2) ? -1 - below(9) : call.outputs + below(9);
    float *codes = array(count * n * 4), *weights = array(count * n * 4), *mixed = array(count * n * 4);
    int expected = !matrix ? BAD_RATES : stray ? BAD_ROW : OK;
    call.tokens = count, call.x = rows, call.type = FLOAT32, call.y = codes;
    require(decode_codes(&call) == expected, "the status of decode_codes");
    call.y = weights;
    require(decode_rows(&call) == expected, "the status of decode_rows");
    if (expected != OK) return;
    for (int64_t i = 0; i < count * n; i++) {
        require(codes[i] == (float)matrix[rows[i / n] * n + i % n], "a decoded code");
        weights[i] /= number_at(call.trellis.column_scales.at, i % n, call.trellis.column_scales.type);
    }
    Call mixer = {count, call.threads, call.level, .x = weights, .y = mixed, .inputs = n, .outputs = n};
    require(apply_butterfly(&mixer, 0) == OK, "the status of the butterfly");
    for (int64_t i = 0; i < count * n; i++) require(fabs(mixed[i] - codes[i]) < 1e-4, "a decoded row, mixed again");
}

int main(int count, char **arguments) {
    if (count != 3) return fprintf(stderr, "Usage: fuzz FIRST_SEED CASES\n"), 2;
    uint64_t first = atoll(arguments[1]), cases = atoll(arguments[2]), refused = 0;
    for (seed = first; seed < first + cases; seed++) {
        state = seed * 0xD1342543DE82EF95u;
        Call call = random_layer();
        do call.level = below(5);
        while (!supports(call.level));
        const double *matrix = plain_codes(&call);
        refused += !matrix;
        check_matmul(call, matrix), check_rows(call, matrix);
        while (allocated) free(allocations[--allocated]);
    }
    printf("%llu cases passed, of which %llu were refused.\n", (unsigned long long)cases, (unsigned long long)refused);
}
