// The operations that change a row of logits in place. sampling/interface.py defines them.
#pragma once

#define LARGEST_LOGIT 1e37
#define MASS_SCALE 0x1p40f

INLINE bool is_penalized(const struct sampler_options *options) {
    return options->repetition_penalty != 1 || options->frequency_penalty != 0 ||
           options->presence_penalty != 0;
}

INLINE float penalized(float x, int32_t count, const struct sampler_options *with) {
    double y = x > 0 ? x / with->repetition_penalty : x * with->repetition_penalty;
    x = y > LARGEST_LOGIT ? LARGEST_LOGIT : y < -LARGEST_LOGIT ? -LARGEST_LOGIT : y;
    return count > 1 ? x - (with->frequency_penalty * (count / 2) + with->presence_penalty) : x;
}

// `counts` lacks the drafts, so their tokens are done apart, from the logits as they were.
static void penalize(float *x, i64 n, const int32_t *counts, const int32_t *drafts, i64 drafted,
                     const struct sampler_options *with) {
    float apart[drafted + 1];
    for (i64 i = 0; i < drafted; i++) {
        int32_t count = counts[drafts[i]];
        for (i64 j = 0; j < drafted; j++) count += 2 * (drafts[j] == drafts[i]);
        apart[i] = penalized(x[drafts[i]], count, with);
    }
    for (i64 id = 0; id < n; id++)
        if (__builtin_expect(counts[id], 0)) x[id] = penalized(x[id], counts[id], with);
    for (i64 i = 0; i < drafted; i++) x[drafts[i]] = apart[i];
}

// Walks the trie of sampling/rules.py back from the end of the answer.
static void ban_bad_words(float *x, const int32_t *edges, const int32_t *first_edges,
                          const int32_t *answer, i64 length) {
    for (i64 node = 0, next; node >= 0; node = next, length--) {
        next = -1;
        for (i64 e = first_edges[node]; e < first_edges[node + 1]; e++) {
            if (edges[e] < 0)
                x[~edges[e]] = MINUS_INFINITY;
            else if (length > 0 && edges[e] == answer[length - 1])
                next = e + 1;
        }
    }
}

static void ban_repeated_ngrams(float *x, const int32_t *tokens, i64 length, i64 size) {
    for (i64 end = size - 1; end < length; end++) {
        if (size > 1 && tokens[end - 1] != tokens[length - 1]) continue;
        if (x[tokens[end]] == MINUS_INFINITY) continue; // or a run of one token would be quadratic
        if (!memcmp(tokens + end - (size - 1), tokens + length - (size - 1), 4 * (size - 1)))
            x[tokens[end]] = MINUS_INFINITY;
    }
}

static void apply_mask(float *x, i64 n, const uint32_t *allowed) {
    for (i64 start = 0; start < n; start += 32)
        for (uint32_t left = ~allowed[start / 32]; left; left &= left - 1)
            if (start + __builtin_ctz(left) < n) x[start + __builtin_ctz(left)] = MINUS_INFINITY;
}

static void adjust_row(const void *argument, i64 row) {
    const struct adjust *call = argument;
    const i64 n = call->logits.width, slot = call->rows.slots[row];
    const i64 length = call->rows.lengths[row], drafted = call->rows.drafts[row];
    const struct sampler_options *options = &call->rows.options[slot];
    const int32_t *tokens = call->rows.tokens + slot * call->rows.positions;
    const int32_t *rules = options->rules;
    float *x = row_of(call->logits.matrix, row);

    if (rules) {
        const float *values = (const float *)(rules + 3 + rules[0]);
        for (i64 i = 0; i < rules[0]; i++) x[rules[3 + i]] += values[i];
    }
    if (is_penalized(options))
        penalize(x, n, call->rows.counts + slot * n, tokens + length - drafted, drafted, options);
    if (rules) {
        const int32_t *ends = rules + 3 + 2 * rules[0], *edges = ends + rules[1];
        const i64 generated = length - options->prompt_length;
        for (i64 i = 0; generated < options->min_tokens && i < rules[1]; i++)
            x[ends[i]] = MINUS_INFINITY;
        ban_bad_words(x, edges, edges + rules[2], tokens + options->prompt_length, generated);
    }
    if (options->no_repeat_ngram_size)
        ban_repeated_ngrams(x, tokens, length, options->no_repeat_ngram_size);
    if (call->mask_of_row[row] >= 0)
        apply_mask(x, n, call->masks + call->mask_of_row[row] * CEIL_DIV(n, 32));
}

INLINE bool any_lane(bits mask) { return sum_of_lanes((vec)(mask & (bits)splat(1))) != 0; }

static bool has_nan_or_plus_infinity(const float *x, i64 n) {
    bits found = (bits)splat(0);
    for (i64 i = 0; i < n; i += LANES)
        found |= ~(bits)(load_some(x + i, n - i, 0) < splat(__builtin_inff()));
    return any_lane(found);
}

// The best of a row: all above `value`, and the first `ties` that equal it.
struct cutoff {
    float value;
    i64 ties;
};

INLINE bool is_kept(struct cutoff *cutoff, float x) {
    return x > cutoff->value || (x == cutoff->value && cutoff->ties-- > 0);
}

// Turns the bits of a float into a key that ascends from the best to the worst, and back.
#define FLIP_KEY(u) ((u) ^ (((u) >> 31) - 1) >> 1)

INLINE vec mass_of(vec x) { return power_of_two(x * LOG2_E) * MASS_SCALE; }

// The fewest best that number `wanted`, or with `share` above 0, that hold so much of the mass.
// It is a radix select: each pass counts the candidates by the next digit of their keys.
static struct cutoff find_cutoff(const float *x, i64 n, i64 wanted, double share) {
    enum { DIGIT = 11, BINS = 1 << DIGIT };
    uint32_t prefix = 0, known = 0;
    for (int shift = 2 * DIGIT; shift >= 0; known = ~0u << shift, shift -= DIGIT) {
        i64 bins[BINS] = {0}, total = 0, bin = 0;
        for (i64 i = 0; i < n; i += LANES) {
            vec some = load_some(x + i, n - i, MINUS_INFINITY) + 0; // no -0
            bits keys = FLIP_KEY((bits)some);
            bits alive = (bits)((keys & known) == prefix) & (bits)(some > splat(MINUS_INFINITY));
            if (!any_lane(alive)) continue;
            vec weights = (vec)((bits)(share > 0 ? mass_of(some) : splat(1)) & alive);
            keys = keys >> shift & (BINS - 1);
            UNROLLED(lane, LANES) bins[keys[lane]] += (i64)weights[lane];
        }
        if (!known) {
            for (i64 i = 0; i < BINS; i++) total += bins[i];
            if (share > 0) wanted = MIN(total, (i64)__builtin_ceil(share * total));
            if (wanted > total) return (struct cutoff){MINUS_INFINITY, wanted - total};
        }
        for (; wanted > bins[bin]; bin++) wanted -= bins[bin];
        prefix |= (uint32_t)bin << shift;
    }
    struct cutoff cutoff = {0, wanted};
    prefix = FLIP_KEY(prefix);
    memcpy(&cutoff.value, &prefix, sizeof prefix);
    if (share > 0) cutoff.ties = CEIL_DIV(wanted, (i64)mass_of(splat(cutoff.value))[0]);
    return cutoff;
}

static void keep_best(float *x, i64 n, struct cutoff cutoff) {
    for (i64 i = 0; i < n; i += LANES) {
        vec some = load_some(x + i, n - i, MINUS_INFINITY);
        bits kept = (bits)(some > splat(cutoff.value));
        if (any_lane((bits)(some == splat(cutoff.value))))
            UNROLLED(lane, LANES) kept[lane] = -is_kept(&cutoff, some[lane]);
        bits result = ((bits)some & kept) | ((bits)splat(MINUS_INFINITY) & ~kept);
        store_some(x + i, n - i, (vec)result);
    }
}

static void truncate_row(const void *argument, i64 row) {
    const struct truncate *call = argument;
    const struct sampler_options *options = &call->rows.options[call->rows.slots[row]];
    const i64 n = call->logits.width;
    float *x = row_of(call->logits.matrix, row);
    if (options->temperature == 0 || has_nan_or_plus_infinity(x, n)) return;
    const float top = largest_of(x, n), temperature = options->temperature;
    if (top == MINUS_INFINITY) return;
    for (i64 i = 0; i < n; i += LANES)
        store_some(x + i, n - i, (load_some(x + i, n - i, 0) - top) / temperature);
    if (options->log_min_p > MINUS_INFINITY)
        keep_best(x, n, (struct cutoff){options->log_min_p, n});
    if (options->top_k) keep_best(x, n, find_cutoff(x, n, options->top_k, 0));
    if (options->top_p < 1) keep_best(x, n, find_cutoff(x, n, 0, options->top_p));
}
