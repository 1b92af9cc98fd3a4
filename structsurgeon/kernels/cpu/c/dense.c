/* out = a b^T for dense floats, through 16-bit integers, which x86 multiplies twice as fast. ../dense.py packs `Dense`.
 *
 * Each run of DEPTH values in a row is scaled to a norm of 32767. By Cauchy and Schwarz, no sum then leaves 31 bits.
 * A value's error is about 1/7000 of its run's root mean square, and every instruction set gives the same sums.
 */
#include "call.h"
#include "threads.h"

#ifdef __x86_64__
#include <immintrin.h>

enum {
    DEPTH = 256,     /* values that share a scale */
    PANEL_ROWS = 32, /* of `b`, that are packed side by side */
    TILE_ROWS = 6,   /* of `a`, likewise. They take the room of 8. */
    JOB_A = 120,     /* rows of `a` whose sums stay in the second-level cache */
    JOB_B = 256,     /* with at most so many of `b` */
    GATHERED = 32,   /* rows that are read at once */
};

typedef struct {
    const char *at;
    int64_t type, rows, row_stride, column_stride; /* One of the strides is 1. */
} Matrix;

typedef struct {
    Matrix a, b;
    int64_t columns, vnni, threads, out_stride;
    int64_t adds; /* 0 to set `out`, 1 to add to it, and -1 to subtract from it */
    float *out;
    int32_t *packed_a, *packed_b; /* [runs][tiles or panels][DEPTH / 2 + 1][8 or 32]: pairs of values, then steps */
} Dense;

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define UNROLLED _Pragma("GCC unroll 8")
#define LINES (DEPTH / 2 + 1)

/* With the intrinsics' own types, gcc keeps the sums on the stack. */
typedef int32_t eight __attribute__((vector_size(32)));
typedef int32_t sixteen __attribute__((vector_size(64), aligned(4), may_alias));

AVX2 SHARED __m256 read_eight(const Matrix *matrix, int64_t at, int64_t count, const int type) {
    const int size = type == FLOAT32 ? 4 : 2;
    const char *from = matrix->at + at * size;
    char padded[32];
    if (count < 8) {
        memset(padded, 0, 32);
        if (count > 0) memcpy(padded, from, count * size);
        from = padded;
    }
    if (type == FLOAT32) return _mm256_loadu_ps((const float *)from);
    __m128i halves = _mm_loadu_si128((const __m128i *)from);
    if (type == FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 SHARED void write_transposed(float *to, const __m256 *rows) {
    __m256 pairs[8], fours[8];
    UNROLLED for (int k = 0; k < 8; k += 2)
        pairs[k] = _mm256_unpacklo_ps(rows[k], rows[k + 1]), pairs[k + 1] = _mm256_unpackhi_ps(rows[k], rows[k + 1]);
    UNROLLED for (int k = 0; k < 8; k += 2) {
        int first = k / 4 * 4 + k % 4 / 2;
        fours[k] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[k + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLLED for (int k = 0; k < 4; k++) {
        _mm256_storeu_ps(to + k * GATHERED, _mm256_permute2f128_ps(fours[k], fours[k + 4], 0x20));
        _mm256_storeu_ps(to + (k + 4) * GATHERED, _mm256_permute2f128_ps(fours[k], fours[k + 4], 0x31));
    }
}

/* [depth][GATHERED] floats from (row, column) on, with zeros past the matrix's edges. */
AVX2 SHARED void gather(float *to, const Matrix *matrix, int64_t row, int64_t column, int depth, const int type) {
    if (matrix->column_stride != 1)
        for (int k = 0; k < ROUND_UP(depth, 2); k++) {
            int64_t at = (column + k) * matrix->column_stride + row, count = k < depth ? matrix->rows - row : 0;
            UNROLLED for (int r = 0; r < GATHERED; r += 8)
                _mm256_storeu_ps(to + k * GATHERED + r, read_eight(matrix, at + r, count - r, type));
        }
    else
        for (int r = 0; r < GATHERED; r += 8)
            for (int k = 0; k < depth; k += 8) {
                __m256 rows[8];
                UNROLLED for (int i = 0; i < 8; i++) {
                    int64_t at = (row + r + i) * matrix->row_stride + column + k;
                    rows[i] = read_eight(matrix, at, row + r + i < matrix->rows ? depth - k : 0, type);
                }
                write_transposed(to + k * GATHERED + r, rows);
            }
}

/* Eight gathered rows, into lines that lie `stride` apart. */
AVX2 SHARED void quantize(int32_t *to, const int stride, const float *from, int depth) {
    __m256 even = _mm256_set1_ps(1e-34f), odd = even; /* More than all the squares that underflow. */
    for (int k = 0; k < depth; k += 2) {
        __m256 first = _mm256_loadu_ps(from + k * GATHERED), second = _mm256_loadu_ps(from + (k + 1) * GATHERED);
        even = _mm256_fmadd_ps(first, first, even), odd = _mm256_fmadd_ps(second, second, odd);
    }
    __m256 step = _mm256_div_ps(_mm256_sqrt_ps(_mm256_add_ps(even, odd)), _mm256_set1_ps(32767));
    __m256 scale = _mm256_div_ps(_mm256_set1_ps(1), step);
    for (int k = 0; k < depth; k += 2) {
        __m256i first = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(from + k * GATHERED), scale));
        __m256i second = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(from + (k + 1) * GATHERED), scale));
        __m256i both = _mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xaa);
        _mm256_storeu_si256((__m256i *)(to + k / 2 * stride), both);
    }
    _mm256_storeu_ps((float *)(to + (LINES - 1) * stride), step);
}

/* One run of a panel of `b`, or of five tiles of `a`. */
AVX2 static void pack(int32_t *to, const Dense *dense, int is_b, int64_t row, int64_t run) {
    const Matrix *matrix = is_b ? &dense->b : &dense->a;
    int depth = MIN(DEPTH, dense->columns - run * DEPTH);
    _Alignas(64) float values[DEPTH * GATHERED];
    if (matrix->type == FLOAT32) gather(values, matrix, row, run * DEPTH, depth, FLOAT32);
    else if (matrix->type == BFLOAT16) gather(values, matrix, row, run * DEPTH, depth, BFLOAT16);
    else gather(values, matrix, row, run * DEPTH, depth, FLOAT16);
    for (int r = 0; is_b && r < PANEL_ROWS; r += 8) quantize(to + r, PANEL_ROWS, values + r, depth);
    for (int r = 0; !is_b && r + 8 <= GATHERED && row + r < matrix->rows; r += TILE_ROWS)
        quantize(to + r / TILE_ROWS * LINES * 8, 8, values + r, depth);
}

/* Both add a tile times a panel to [TILE_ROWS][PANEL_ROWS] sums. */
AVX2 static void multiply_with_avx2(float *sums, const int32_t *tile, const int32_t *panel, int pairs) {
    for (int half = 0; half < PANEL_ROWS; half += 16) {
        eight parts[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) parts[r][0] = parts[r][1] = (eight){0};
        for (int k = 0; k < pairs; k++) {
            const __m256i *line = (const __m256i *)(panel + k * PANEL_ROWS + half);
            __m256i b[2] = {_mm256_loadu_si256(line), _mm256_loadu_si256(line + 1)};
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                __m256i a = _mm256_set1_epi32(tile[k * 8 + r]);
                UNROLLED for (int v = 0; v < 2; v++) {
                    parts[r][v] += (eight)_mm256_madd_epi16(a, b[v]);
                    KEEP(parts[r][v]);
                }
            }
        }
        const float *a_steps = (const float *)tile + (LINES - 1) * 8;
        const float *b_steps = (const float *)panel + (LINES - 1) * PANEL_ROWS + half;
        UNROLLED for (int r = 0; r < TILE_ROWS; r++)
            UNROLLED for (int v = 0; v < 2; v++) {
                float *at = sums + r * PANEL_ROWS + half + 8 * v;
                __m256 steps = _mm256_mul_ps(_mm256_set1_ps(a_steps[r]), _mm256_loadu_ps(b_steps + 8 * v));
                __m256 part = _mm256_cvtepi32_ps((__m256i)parts[r][v]);
                _mm256_storeu_ps(at, _mm256_fmadd_ps(part, steps, _mm256_loadu_ps(at)));
            }
    }
}

__attribute__((target("avx512f,avx512bw,avx512vnni"))) static void
multiply_with_vnni(float *sums, const int32_t *tile, const int32_t *panel, int pairs) {
    sixteen parts[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) parts[r][0] = parts[r][1] = (sixteen){0};
    for (int k = 0; k < pairs; k++) {
        __m512i b[2] = {_mm512_loadu_si512(panel + k * PANEL_ROWS), _mm512_loadu_si512(panel + k * PANEL_ROWS + 16)};
        UNROLLED for (int r = 0; r < TILE_ROWS; r++)
            UNROLLED for (int v = 0; v < 2; v++) {
                parts[r][v] = (sixteen)_mm512_dpwssd_epi32((__m512i)parts[r][v], _mm512_set1_epi32(tile[k * 8 + r]), b[v]);
                KEEP(parts[r][v]);
            }
    }
    _Alignas(64) int32_t whole[TILE_ROWS][PANEL_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < 2; v++) *(sixteen *)(whole[r] + 16 * v) = parts[r][v];
    const float *a_steps = (const float *)tile + (LINES - 1) * 8;
    const float *b_steps = (const float *)panel + (LINES - 1) * PANEL_ROWS;
    for (int r = 0; r < TILE_ROWS; r++)
        for (int c = 0; c < PANEL_ROWS; c++) sums[r * PANEL_ROWS + c] += whole[r][c] * (a_steps[r] * b_steps[c]);
}

static void pack_a(void *given, int64_t job, int thread) {
    const Dense *dense = given;
    const int64_t at_once = GATHERED / TILE_ROWS, tiles = DIVIDE_UP(dense->a.rows, TILE_ROWS);
    int64_t groups = DIVIDE_UP(tiles, at_once), runs = DIVIDE_UP(dense->columns, DEPTH);
    int is_by_rows = dense->a.column_stride == 1; /* Memory is read in its own order. */
    int64_t tile = (is_by_rows ? job / runs : job % groups) * at_once, run = is_by_rows ? job % runs : job / groups;
    pack(dense->packed_a + (run * tiles + tile) * LINES * 8, dense, 0, tile * TILE_ROWS, run);
}

/* As many for each thread. */
static int64_t jobs_of(const Dense *dense) { return ROUND_UP(DIVIDE_UP(dense->b.rows, JOB_B), dense->threads); }

/* Some panels of `b`, which this thread packs, times all of `a`. */
AVX2 static void multiply(void *given, int64_t job, int thread) {
    const Dense *dense = given;
    int64_t runs = DIVIDE_UP(dense->columns, DEPTH), tiles = DIVIDE_UP(dense->a.rows, TILE_ROWS);
    int64_t all = DIVIDE_UP(dense->b.rows, PANEL_ROWS), first = all * job / jobs_of(dense) * PANEL_ROWS;
    int64_t panels = all * (job + 1) / jobs_of(dense) - first / PANEL_ROWS;
    int32_t *own = dense->packed_b + thread * (runs * LINES + JOB_A) * JOB_B;
    float(*sums)[JOB_A][PANEL_ROWS] = (void *)(own + runs * LINES * JOB_B);
    for (int64_t row = 0; row < dense->a.rows; row += JOB_A) {
        int64_t height = MIN(JOB_A, dense->a.rows - row);
        for (int p = 0; p < panels; p++) memset(sums[p], 0, ROUND_UP(height, TILE_ROWS) * sizeof(sums[p][0]));
        for (int64_t run = 0; run < runs; run++)
            for (int p = 0; p < panels; p++) {
                /* Where `a` is short, each panel is used once, and one place serves for all. */
                int32_t *panel = own + (dense->a.rows > JOB_A) * (run * panels + p) * LINES * PANEL_ROWS;
                if (!row) pack(panel, dense, 1, first + p * PANEL_ROWS, run);
                int pairs = DIVIDE_UP(MIN(DEPTH, dense->columns - run * DEPTH), 2);
                for (int r = 0; r < height; r += TILE_ROWS) {
                    const int32_t *tile = dense->packed_a + (run * tiles + (row + r) / TILE_ROWS) * LINES * 8;
                    (dense->vnni ? multiply_with_vnni : multiply_with_avx2)(sums[p][r], tile, panel, pairs);
                }
            }
        for (int r = 0; r < height; r++)
            for (int p = 0; p < panels; p++) {
                float *restrict out = dense->out + (row + r) * dense->out_stride + first + p * PANEL_ROWS;
                int count = MIN(PANEL_ROWS, dense->b.rows - first - p * PANEL_ROWS);
                const float sign = dense->adds;
                if (!sign) memcpy(out, sums[p][r], count * sizeof(float));
                else for (int c = 0; c < count; c++) out[c] += sign * sums[p][r][c];
            }
    }
}

int dense_matmul(Dense *given) {
    Dense dense = *given;
    int64_t runs = DIVIDE_UP(dense.columns, DEPTH), tiles = DIVIDE_UP(dense.a.rows, TILE_ROWS);
    int64_t of_a = ROUND_UP(runs * tiles * LINES * 8, 16), of_b = dense.threads * (runs * LINES + JOB_A) * JOB_B;
    char *memory = malloc((of_a + of_b) * sizeof(int32_t) + 64);
    if (!memory) return NO_MEMORY;
    dense.packed_a = (int32_t *)(memory + (-(uintptr_t)memory & 63)), dense.packed_b = dense.packed_a + of_a;
    share(dense.threads, runs * DIVIDE_UP(tiles, GATHERED / TILE_ROWS), pack_a, &dense);
    share(dense.threads, jobs_of(&dense), multiply, &dense);
    free(memory);
    return OK;
}
#endif
