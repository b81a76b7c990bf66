// The AVX-512 and AMX that the kernels use, lane by lane, so that any CPU can check their logic.
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));

#define LANEWISE(type, count, value)                                                               \
    type r;                                                                                        \
    for (int i = 0; i < count; i++) r[i] = value;                                                  \
    return r

static float widened(uint16_t x) {
    return ((union {
               uint32_t u;
               float f;
           }){(uint32_t)x << 16})
        .f;
}

static uint16_t rounded(float x) {
    uint32_t u = ((union {
                     float f;
                     uint32_t u;
                 }){x})
                     .u;
    return x != x ? u >> 16 | 0x40 : (u + 0x7FFF + (u >> 16 & 1)) >> 16;
}

static float half(uint16_t x) {
    return ((union {
               uint16_t u;
               _Float16 f;
           }){x})
        .f;
}

static __m512 _mm512_set1_ps(float x) { LANEWISE(__m512, 16, x); }
static __m512 _mm512_max_ps(__m512 a, __m512 b) { LANEWISE(__m512, 16, a[i] > b[i] ? a[i] : b[i]); }
static __m512 _mm512_min_ps(__m512 a, __m512 b) { LANEWISE(__m512, 16, a[i] < b[i] ? a[i] : b[i]); }
static __m512 _mm512_cvtph_ps(__m256i a) { LANEWISE(__m512, 16, half(a[i])); }
static __m512i _mm512_cvtepu16_epi32(__m256i a) { LANEWISE(__m512i, 16, a[i]); }
static __m256i _mm256_loadu_si256(const uint16_t *p) { LANEWISE(__m256i, 16, p[i]); }

static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    LANEWISE(__m512, 16, __builtin_fmaf(a[i], b[i], c[i]));
}

static __m512bh _mm512_cvtne2ps_pbh(__m512 a, __m512 b) {
    LANEWISE(__m512bh, 32, rounded(i < 16 ? b[i] : a[i - 16]));
}

static __m512i _mm512_permutexvar_epi16(__m512i places, __m512i table) {
    __m512bh r;
    for (int i = 0; i < 32; i++) r[i] = ((__m512bh)table)[((__m512bh)places)[i] % 32];
    return (__m512i)r;
}

static __m512 _mm512_dpbf16_ps(__m512 c, __m512bh a, __m512bh b) {
    LANEWISE(__m512, 16,
             c[i] + widened(a[2 * i + 1]) * widened(b[2 * i + 1]) +
                 widened(a[2 * i]) * widened(b[2 * i]));
}

// AMX, after the pseudocode in Intel's manual. The bytes from 48 on give each register's rows,
// and the pairs from 16 on their length.
static _Thread_local uint8_t tile_shapes[64];
static _Thread_local union {
    uint16_t halves[16][32];
    float floats[16][16];
    int32_t integers[16][16];
    uint8_t bytes[16][64];
} tile_registers[8];

static void multiply_tiles(int c, int a, int b) {
    for (int m = 0; m < tile_shapes[48 + c]; m++) {
        for (int n = 0; n < 16; n++) {
            float sums[2] = {0};
            for (int k = 0; k < 32; k++)
                sums[k % 2] += widened(tile_registers[a].halves[m][k]) *
                               widened(tile_registers[b].halves[k / 2][2 * n + k % 2]);
            tile_registers[c].floats[m][n] += sums[0] + sums[1];
        }
    }
}

static void dot_tiles(int c, int a, int b) {
    if (tile_shapes[16 + 2 * a] != 4 * tile_shapes[48 + b]) __builtin_trap();
    if (tile_shapes[48 + a] != tile_shapes[48 + c]) __builtin_trap();
    for (int m = 0; m < tile_shapes[48 + c]; m++)
        for (int n = 0; n < 16; n++)
            for (int k = 0; k < tile_shapes[16 + 2 * a]; k++)
                tile_registers[c].integers[m][n] += (int8_t)tile_registers[a].bytes[m][k] *
                                                    tile_registers[b].bytes[k / 4][4 * n + k % 4];
}

#define TILE_ROWS_OF(t) for (int m = 0; m < tile_shapes[48 + t]; m++)
#define AMX_CONFIGURE(shapes) memcpy(tile_shapes, &shapes, 64)
#define AMX_RELEASE() memset(tile_shapes, 0, 64)
#define AMX_ZERO(t) memset(&tile_registers[t], 0, 1024)
#define AMX_LOAD(t, from, stride)                                                                  \
    TILE_ROWS_OF(t) memcpy(tile_registers[t].floats[m], (const char *)(from) + m * (stride), 64)
#define AMX_STORE(t, to, stride)                                                                   \
    TILE_ROWS_OF(t) memcpy((char *)(to) + m * (stride), tile_registers[t].floats[m], 64)
#define AMX_MULTIPLY multiply_tiles
#define AMX_DOTS dot_tiles

#define enable_amx() 1
#define __builtin_cpu_supports(feature) (strncmp(feature, "avx512", 6) == 0)

// A build for the tests has one backend, and the others are NULL.
#pragma weak run_amx
#pragma weak run_avx512bf16
#pragma weak run_avx512
#pragma weak run_avx2
#pragma weak run_portable
