// The vector type that the kernels are written in. An instruction set's file defines:
//
//   LANES              floats in a vector
//   STRIP_PANELS       panels of a weight that make one task: 2 or 4
//   TILE_PANELS(rows)  panels whose sums fit in registers for that many rows
//   splat, fused (a * b + c), widen_f16, and larger and smaller, which give `b` if either is NaN
//
// The compiler may not fuse or reorder arithmetic, so the source fixes every rounding.
#pragma once

#include <string.h>

#include "calls.h"

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

enum { PARTS = PANEL / LANES }; // vectors across a panel

// A loop over registers, whose count is a constant once everything is inlined.
#ifdef __clang__
#define UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define UNROLL_FULLY _Pragma("GCC unroll 16")
#endif
#define UNROLLED(i, count) UNROLL_FULLY for (int i = 0, i##_end = (count); i < i##_end; i++)

INLINE vec load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }

// The tail of a row goes through the same instructions as its body. `left` floats remain in it.
INLINE vec load_some(const float *p, i64 left, float fill) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < left ? p[i] : fill;
    return load(lanes);
}

INLINE void store_some(float *p, i64 left, vec v) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(p, v);
    } else {
        float lanes[LANES];
        store(lanes, v);
        for (int i = 0; i < left; i++) p[i] = lanes[i];
    }
}

// Each lane trades places with the one that far away. Compilers make one shuffle of it.
INLINE vec swapped(vec v, int distance) {
    vec other = v;
    UNROLLED(i, LANES) other[i] = v[i ^ distance];
    return other;
}

INLINE float sum_of_lanes(vec v) {
    UNROLLED(level, __builtin_ctz(LANES)) v += swapped(v, LANES / 2 >> level);
    return v[0];
}

// A long sum is PANEL partial sums, of which term `i` joins number `i % PANEL`. They lie across
// PARTS vectors and are added by halves, so the width of a vector cannot change the total.
INLINE float sum_of_parts(const vec *parts) {
    vec left[PARTS];
    UNROLLED(p, PARTS) left[p] = parts[p];
    UNROLLED(level, __builtin_ctz(PARTS))
        UNROLLED(p, PARTS / 2 >> level) left[p] += left[p + (PARTS / 2 >> level)];
    return sum_of_lanes(left[0]);
}

// Goes through `count` terms a vector at a time: `i` is its first term, and `part` the vector of
// partial sums that it joins. The last ones may lie wholly past the end.
#define FOR_PARTS(i, part, count)                                                                  \
    for (i64 i##_panel = 0; i##_panel < (count); i##_panel += PANEL)                               \
        UNROLL_FULLY for (i64 part = 0, i = i##_panel; part < PARTS; part++, i += LANES)

INLINE vec larger(vec a, vec b);

// Never -0, or the order of the lanes would choose between the two zeros.
INLINE float largest_lane(vec v) {
    UNROLLED(level, __builtin_ctz(LANES)) v = larger(v, swapped(v, LANES / 2 >> level));
    return v[0] + 0;
}
