// The operations that read a row of logits: the draw and the scores.
#pragma once

enum { STRETCH = 256 }; // logits that are summed in float32, or searched for their maximum, at once

static float log_of_total(const float *x, i64 n, float top) {
    double total = 0;
    for (i64 start = 0; start < n; start += STRETCH) {
        vec sums[PARTS] = {0};
        FOR_PARTS(i, part, MIN(STRETCH, n - start))
            sums[part] += softmax_terms(x + start + i, n - start - i, top);
        total += sum_of_parts(sums);
    }
    return logarithm(total);
}

static void score_row(const void *argument, i64 row) {
    const struct score *call = argument;
    const i64 n = call->logits.width, token = call->tokens[row], wanted = call->alternatives[row];
    const float *x = row_of(call->logits.matrix, row);
    if (wanted < 0) return;
    uint32_t *out = call->out + row * call->out_width, rank = 1;
    const float top = largest_of(x, n), own = x[token];
    for (i64 id = 0; id < token; id++) rank += x[id] >= own;
    for (i64 id = token; id < n; id++) rank += x[id] > own;
    *out++ = bits_of(top), *out++ = bits_of(log_of_total(x, n, top));
    *out++ = bits_of(own), *out++ = rank;
    if (!wanted) return;
    memset(out, 0, 2 * wanted * sizeof *out); // NaNs are never among the best
    struct cutoff cutoff = find_cutoff(x, n, wanted, 0);
    for (i64 id = 0; id < n; id++)
        if (is_kept(&cutoff, x[id])) *out++ = id, *out++ = bits_of(x[id]);
}

static i64 argmax(const float *x, i64 n) {
    float top = MINUS_INFINITY;
    i64 best = -1;
    for (i64 start = 0; start < n; start += STRETCH) {
        float largest = largest_of(x + start, MIN(STRETCH, n - start));
        if (largest > top) top = largest, best = start;
    }
    while (best >= 0 && x[best] != top) best++;
    return best;
}

#define SPLITMIX_STEP 0x9E3779B97F4A7C15u

INLINE uint64_t splitmix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

// -ln(-ln(1 - u)), which is never above -ln(u).
static double gumbel(uint64_t random) {
    double u = ((random >> 12) + 0.5) * 0x1p-52;
    return -logarithm(u < 0.25 ? log_ratio(u / (2 - u)) : -logarithm(1 - u));
}

static i64 gumbel_max(const float *x, i64 n, uint64_t key) {
    double top = MINUS_INFINITY;
    i64 best = -1;
    for (i64 id = 0; id < n; id++) {
        uint64_t random = splitmix(key + SPLITMIX_STEP * (id + 1));
        // The leading zeros bound the noise, and all but a few tokens lose even with that bound.
        double bound = 0.6932 * (__builtin_clzll(random | 1) + 1);
        if (!(x[id] + bound > top)) continue;
        double score = x[id] + gumbel(random);
        if (score > top) top = score, best = id;
    }
    return best;
}

static void draw_row(const void *argument, i64 row) {
    const struct draw *call = argument;
    const i64 n = call->logits.width, slot = call->rows.slots[row];
    const i64 length = call->rows.lengths[row];
    const struct sampler_options *options = &call->rows.options[slot];
    const float *x = row_of(call->logits.matrix, row);
    uint64_t key = splitmix(options->seed + SPLITMIX_STEP);
    key = splitmix(key ^ (options->choice << 32 | length));
    i64 token = options->temperature > 0 ? gumbel_max(x, n, key) : argmax(x, n);
    enum drawn outcome = token < 0 ? ALL_FORBIDDEN : DRAWN;
    if (has_nan_or_plus_infinity(x, n)) outcome = NOT_FINITE;
    if (outcome != DRAWN) token = 0;
    call->tokens[row] = token, call->outcomes[row] = outcome;
    if (call->rows.drafts[row]) return;
    call->rows.tokens[slot * call->rows.positions + length] = token;
    if (is_penalized(options)) call->rows.counts[slot * n + token] += 2;
}
