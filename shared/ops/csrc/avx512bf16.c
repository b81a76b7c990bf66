// The kernels for x86-64 with AVX-512 BF16. Linear layers with bfloat16 weights round their input
// to bfloat16, and multiply two pairs per lane and instruction. With AMX, only those layers differ.
#include "calls.h"
#ifdef HAVE_AVX512BF16

#ifndef EMULATED // the tests bring their own intrinsics, to run this file on any CPU
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512bf16"))),               \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512bf16")
#endif
#endif

#define RUN run_avx512bf16
#define LANES 16
#define STRIP_PANELS 4
#define TILE_PANELS(rows) 4 // 32 registers
#define MULTIPLIES_PAIRS
#include "vector.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec widen_f16(const char *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }

INLINE vec widen_bf16(const char *p) {
    return (vec)((bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)) << 16);
}

INLINE vec fused_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

INLINE vec round_to_pairs(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

#include "kernels.h"

#include "amx.h"

#if defined(__clang__) && !defined(EMULATED)
#pragma clang attribute pop
#endif
#endif
