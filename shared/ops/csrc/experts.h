// What comes before and after the experts' products, which are in linear.h.
#pragma once

INLINE float rank_of(float logit) { return logit == logit ? logit : -MINUS_INFINITY; }

// Which of the chosen experts is the first to give way: of equals, the last.
INLINE i64 weakest_of(const int32_t *experts, i64 chosen, const float *logits) {
    i64 weakest = 0;
    for (i64 i = 1; i < chosen; i++)
        if (rank_of(logits[experts[i]]) <= rank_of(logits[experts[weakest]])) weakest = i;
    return weakest;
}

static void route_row(const void *argument, i64 row) {
    const struct route call = *(const struct route *)argument;
    const i64 chosen = call.chosen;
    const float *logits = row_of(call.logits, row);
    int32_t *experts = call.experts + row * chosen;
    float *weights = call.weights + row * chosen;

    // A better expert joins at the end, so that the list stays in the order of the ids.
    for (i64 i = 0; i < chosen; i++) experts[i] = i;
    i64 weakest = weakest_of(experts, chosen, logits);
    for (i64 expert = chosen; expert < call.groups.experts; expert++) {
        if (rank_of(logits[expert]) <= rank_of(logits[experts[weakest]])) continue;
        memmove(experts + weakest, experts + weakest + 1, (chosen - 1 - weakest) * sizeof *experts);
        experts[chosen - 1] = expert;
        weakest = weakest_of(experts, chosen, logits);
    }

    for (i64 i = 0; i < chosen; i++) weights[i] = logits[experts[i]];
    const float top = largest_of(weights, chosen), *rivals = call.renormalize ? weights : logits;
    const i64 n = call.renormalize ? chosen : call.groups.experts;
    vec sums[PARTS] = {0};
    FOR_PARTS(i, part, n) sums[part] += softmax_terms(rivals + i, n - i, top);
    const float total = sum_of_parts(sums);
    for (i64 i = 0; i < chosen; i += LANES)
        store_some(weights + i, chosen - i, softmax_terms(weights + i, chosen - i, top) / total);
    if (call.scales)
        for (i64 i = 0; i < chosen; i++) weights[i] *= call.scales[experts[i]];
}

static enum status route(const struct route *call, int threads) {
    const struct groups groups = call->groups;
    const i64 pairs = call->count * call->chosen;
    for_rows(route_row, call, call->count, 16 * groups.experts, threads);

    // A counting sort, in which `counts` holds each expert's next place, and at last its end.
    int32_t *places = groups.counts;
    memset(places, 0, groups.experts * sizeof *places);
    for (i64 pair = 0; pair < pairs; pair++) places[call->experts[pair]]++;
    for (i64 expert = groups.experts, place = pairs; expert--;)
        places[expert] = place -= places[expert];
    for (i64 pair = 0; pair < pairs; pair++) groups.order[places[call->experts[pair]]++] = pair;
    for (i64 expert = groups.experts; --expert;) groups.counts[expert] -= places[expert - 1];
    return DONE;
}

static void weighted_sum_row(const void *argument, i64 row) {
    const struct weighted_sum call = *(const struct weighted_sum *)argument;
    const i64 n = call.width;
    const float *weights = row_of(call.weights, row), *x = row_of(call.x, row * call.terms);
    for (i64 i = 0; i < n; i += LANES) {
        vec y = splat(0);
        for (i64 term = 0; term < call.terms; term++)
            y = fused(splat(weights[term]), load_some(x + term * call.x.stride + i, n - i, 0), y);
        if (call.residual.data) y += load_some(row_of(call.residual, row) + i, n - i, 0);
        store_some(row_of(call.out, row) + i, n - i, y);
    }
}
