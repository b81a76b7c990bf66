// All kernels. Each instruction set's file includes this once, after its vector functions.
#pragma once

#include <stdatomic.h>

#include "extensions.h"
#include "pool.h"

#include "functions.h"
#include "tile.h"
#include "rowwise.h"
#include "linear.h"
#include "dense.h"
#include "quantized.h"
#include "integer.h"
#include "experts.h"
#include "cache.h"
#include "attention.h"
#include "recurrent.h"
#include "inputs.h"
#include "logits.h"
#include "sampler.h"

enum status RUN(const struct call *call, int threads) {
    const struct norm *norm = &call->norm;
    const struct rope *rope = &call->rope;
    const struct rope_angles *angles = &call->rope_angles;
    const struct weighted_sum *sum = &call->weighted_sum;
    const struct logits *logits = &call->draw.logits; // each of the sampler's calls begins so
    switch ((enum op)call->op) {
    case PACK: return pack(&call->pack, threads);
    case LINEAR:
        if (call->linear.scaling.kind == W8A8) return linear(integer_tasks, &call->linear, threads);
        return linear(call->linear.scaling.kind ? quantized_tasks : linear_tasks, &call->linear,
                      threads);
    case ROUTE: return route(&call->route, threads);
    case WEIGHTED_SUM:
        return for_rows(weighted_sum_row, sum, sum->count, sum->terms * sum->width, threads);
    case WRITE_KV: return write_kv(&call->write_kv, threads);
    case ATTENTION: return attention(&call->attention, threads);
    case CAUSAL_CONV: return causal_conv(&call->causal_conv, threads);
    case DELTA_RULE: return delta_rule(&call->delta_rule, threads);
    case GATE: return for_rows(gate_row, &call->gate, call->gate.count, call->gate.width, threads);
    case SOFT_CAP: return soft_cap(&call->soft_cap, threads);
    case EMBED: return embed(&call->embed, threads);
    case NORM: return for_rows(norm_row, norm, norm->count, norm->heads * norm->width, threads);
    case ROPE: return for_rows(rope_row, rope, rope->count, rope->heads * rope->half, threads);
    case ROPE_ANGLES:
        return for_rows(rope_angles_row, angles, angles->count, 32 * angles->half, threads);
    case ADJUST: return for_rows(adjust_row, &call->adjust, logits->count, logits->width, threads);
    case TRUNCATE:
        return for_rows(truncate_row, &call->truncate, logits->count, logits->width, threads);
    case DRAW: return for_rows(draw_row, &call->draw, logits->count, logits->width, threads);
    case SCORE: return for_rows(score_row, &call->score, logits->count, logits->width, threads);
    }
    return BAD_INDEX;
}
