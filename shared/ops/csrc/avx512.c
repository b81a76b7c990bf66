// The kernels for x86-64 with AVX-512. They round no input, and give the bits of avx2.c.
#include "calls.h"
#ifdef HAVE_AVX512

#ifndef EMULATED // the tests bring their own intrinsics, to run this file on any CPU
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma"))),    \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,fma")
#endif
#endif

#define RUN run_avx512
#include "avx512.h"

#include "kernels.h"

#if defined(__clang__) && !defined(EMULATED)
#pragma clang attribute pop
#endif
#endif
