// The kernels for x86-64 with AVX-512 BF16. Linear layers with bfloat16 weights round their input
// to bfloat16, and multiply two pairs per lane and instruction. With AMX, only those layers differ.
#include "calls.h"
#ifdef HAVE_AVX512BF16

#ifndef EMULATED // the tests bring their own intrinsics, to run this file on any CPU
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(                                                                      \
    __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma,avx512bf16"))),                  \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,fma,avx512bf16")
#endif
#endif

#define RUN run_common // all but the products that the last two headers add
#define MULTIPLIES_PAIRS
#include "avx512.h"

INLINE vec fused_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

INLINE vec round_to_pairs(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

// Each 16 bits of `places` pick 16 of `table`, by their lowest five.
INLINE vec permute_halves(vec table, bits places) {
    return (vec)_mm512_permutexvar_epi16((__m512i)places, (__m512i)table);
}

#include "kernels.h"

#include "int4_pairs.h"
#include "amx.h"

#if defined(__clang__) && !defined(EMULATED)
#pragma clang attribute pop
#endif
#endif
