// Elementary functions. They are our own, so that no library version can change a bit.
#pragma once

#define LOG2_E 1.4426950408889634f
#define MINUS_INFINITY (-__builtin_inff())

enum { WAYS = 4 };

// x = 2^x for x <= 127, with a relative error under 3e-7. Exactly 1 at 0, and 0 from -127 down.
// It takes several vectors through each step together, because one alone only waits for latency.
INLINE void raise_two(vec *x, int count) {
    const float shifter = 0x1.8p23f + 127; // adding it leaves round(x) + 127 in the low bits
    const float terms[] = {0.00132647352f, 0.00967151754f, 0.0555073377f,
                           0.24022242f,    0.693146978f,   1};
    vec whole[WAYS], p[WAYS];
    UNROLLED(i, count) x[i] = larger(splat(-127), x[i]);
    UNROLLED(i, count) whole[i] = x[i] + shifter;
    UNROLLED(i, count) x[i] -= whole[i] - shifter;
    UNROLLED(n, 6)
        UNROLLED(i, count) p[i] = n ? fused(p[i], x[i], splat(terms[n])) : splat(terms[0]);
    UNROLLED(i, count) x[i] = p[i] * (vec)((bits)whole[i] << 23);
}

INLINE vec power_of_two(vec x) {
    raise_two(&x, 1);
    return x;
}

INLINE vec softmax_terms(const float *logits, i64 left, float top) {
    return power_of_two((load_some(logits, left, MINUS_INFINITY) - top) * LOG2_E);
}

// x * sigmoid(z), given -z * log2(e).
INLINE vec times_sigmoid(vec x, vec exponent) {
    return x / (1 + power_of_two(smaller(splat(127), exponent)));
}

// Through formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is under 1.5e-7.
INLINE vec exact_gelu(vec x) {
    vec size = (vec)((bits)x & 0x7FFFFFFF);
    vec t = 1 / fused(size, splat(0.3275911f * 0.70710678f), splat(1));
    vec p = fused(splat(1.061405429f), t, splat(-1.453152027f));
    p = fused(p, t, splat(1.421413741f));
    p = fused(p, t, splat(-0.284496736f));
    p = fused(p, t, splat(0.254829592f));
    vec erfc = p * t * power_of_two(x * x * (-0.5f * LOG2_E));
    return fused(size * -0.5f, erfc, larger(splat(0), x));
}

INLINE vec activated(enum activation activation, vec x) {
    const float slope = -2 * 0.7978845608f * LOG2_E; // (1 + tanh(z)) / 2 is sigmoid(2z)
    switch (activation) {
    case SILU: return times_sigmoid(x, x * -LOG2_E);
    case SIGMOID: return times_sigmoid(splat(1), x * -LOG2_E);
    case QUICK_GELU: return times_sigmoid(x, x * (-1.702f * LOG2_E));
    case GELU_TANH:
        return times_sigmoid(x, x * fused(x * x, splat(0.044715f * slope), splat(slope)));
    case GELU: return exact_gelu(x);
    default: return x;
    }
}

// ln((1 + s) / (1 - s)) for |s| <= 0.18, to double precision.
static double log_ratio(double s) {
    double sum = 0;
    for (int n = 21; n > 0; n -= 2) sum = sum * (s * s) + 2.0 / n;
    return sum * s;
}

static double logarithm(double x) {
    int exponent;
    double fraction = __builtin_frexp(x, &exponent);
    if (fraction < 0.7071) fraction *= 2, exponent--;
    return exponent * 0.6931471805599453 + log_ratio((fraction - 1) / (fraction + 1));
}

// The largest of `count` floats, not counting NaN.
INLINE float largest_of(const float *x, i64 count) {
    vec top[WAYS];
    UNROLLED(w, WAYS) top[w] = splat(MINUS_INFINITY);
    i64 i = 0;
    for (; i + WAYS * LANES <= count; i += WAYS * LANES)
        UNROLLED(w, WAYS) top[w] = larger(load(x + i + w * LANES), top[w]);
    for (; i < count; i += LANES)
        top[0] = larger(load_some(x + i, count - i, MINUS_INFINITY), top[0]);
    UNROLLED(w, WAYS) top[0] = larger(top[w], top[0]);
    return largest_lane(top[0]);
}
