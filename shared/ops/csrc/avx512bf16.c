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

#define RUN run_avx512bf16
#define MULTIPLIES_PAIRS
#include "avx512.h"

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
