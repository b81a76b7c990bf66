// The vector functions of AVX-512, for both files that are built on it.
#pragma once

#define LANES 16
#define STRIP_PANELS 4
#define TILE_PANELS(rows) 4 // 32 registers
#include "vector.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec widen_f16(const char *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }

INLINE vec widen_bf16(const char *p) {
    return (vec)((bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)) << 16);
}
