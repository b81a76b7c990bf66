// Linear layers. A task is a block of rows times a strip of panels, over the whole depth.
// Experts' rows come in groups, each with a weight of its own. A plain layer's are one group.
#pragma once

#include "cpu_caches.h"

enum {
    STRIP = STRIP_PANELS * PANEL,
    MIN_BLOCK_ROWS = 8 * TILE_ROWS,
};

INLINE enum dtype stored_as(const struct weight *weight) {
#ifdef MULTIPLIES_PAIRS
    if (weight->dtype == BF16) return BF16_PAIRS;
#endif
    return weight->dtype;
}

INLINE i64 panel_bytes(const struct weight *weight) {
    return ROUND_UP(weight->depth, 2) * PANEL * size_of(weight->dtype);
}

INLINE i64 panel_count(const struct weight *weight) {
    return ROUND_UP(CEIL_DIV(weight->columns, PANEL) << weight->gated, STRIP_PANELS);
}

INLINE void transpose(enum dtype dtype, char *panel, const char *source, i64 columns, i64 depth) {
    const i64 size = dtype == F32 ? 4 : 2;
    for (i64 k = 0; k < depth; k++) {
        UNROLLED(j, PANEL) {
            i64 place = dtype == BF16_PAIRS ? (k / 2 * PANEL + j) * 2 + k % 2
                                            : k * PANEL + place_of(dtype, j);
            if (j < columns) memcpy(panel + place * size, source + (j * depth + k) * size, size);
        }
    }
}

static void pack_panels(const void *job, struct tasks *tasks) {
    const struct pack *call = job;
    const struct weight *weight = &call->weight;
    FOR_TASKS(panel, tasks) {
        i64 first = (panel >> weight->gated) * PANEL, depth = weight->depth;
        i64 columns = weight->columns - first;
        if (columns <= 0) continue;
        const char *source = weight->gated && panel % 2 ? call->up_source : call->source;
        source += first * depth * size_of(weight->dtype);
        char *out = weight->data + panel * panel_bytes(weight);
        switch (stored_as(weight)) {
        case F32: transpose(F32, out, source, columns, depth); break;
        case F16: transpose(F16, out, source, columns, depth); break;
        case BF16: transpose(BF16, out, source, columns, depth); break;
        case BF16_PAIRS: transpose(BF16_PAIRS, out, source, columns, depth); break;
        }
    }
}

static enum status pack(const struct pack *call, int threads) {
    parallel(pack_panels, call, panel_count(&call->weight), threads);
    return DONE;
}

struct linear_job {
    const struct linear *call;
    i64 strips, most_rows; // of a block, before it is rounded up to whole tiles
    i64 terms;  // of each sum: the depth, or half of it in pairs
    i64 stride; // of a thread's copy of a block
    atomic_bool *out_of_memory;
};

// Consecutive places in the order of the groups, all in one of them.
struct block {
    i64 group, first, rows;
};

INLINE i64 group_rows(const struct linear *call, i64 group) {
    return call->groups.order ? call->groups.counts[group] : call->count;
}

INLINE i64 row_at(const struct linear *call, i64 place) {
    return call->groups.order ? call->groups.order[place] : place;
}

INLINE const float *input_at(const struct linear *call, i64 place) {
    const i64 row = row_at(call, place);
    return row_of(call->x, call->sharing > 1 ? row / call->sharing : row);
}

// A vector of an input's terms, or zeros past its end, in the form that is multiplied.
INLINE vec load_terms(enum dtype dtype, const float *x, i64 term, i64 depth) {
#ifdef MULTIPLIES_PAIRS
    if (dtype == BF16_PAIRS)
        return round_to_pairs(load_some(x + 2 * term, depth - 2 * term, 0),
                              load_some(x + 2 * term + LANES, depth - 2 * term - LANES, 0));
#endif
    (void)dtype;
    return load_some(x + term, depth - term, 0);
}

// A group of that many rows is cut into blocks of this height, but for the last.
INLINE i64 block_height(const struct linear_job *job, i64 rows) {
    return ROUND_UP(CEIL_DIV(rows, CEIL_DIV(rows, job->most_rows)), TILE_ROWS);
}

INLINE i64 block_count(const struct linear_job *job, i64 rows) {
    return rows <= job->most_rows ? rows > 0 : CEIL_DIV(rows, block_height(job, rows));
}

static struct block find_block(const struct linear_job *job, i64 index) {
    for (i64 group = 0, first = 0;; group++) {
        const i64 rows = group_rows(job->call, group), blocks = block_count(job, rows);
        if (index < blocks) {
            const i64 height = block_height(job, rows), before = index * height;
            return (struct block){group, first + before, MIN(height, rows - before)};
        }
        index -= blocks, first += rows;
    }
}

// No block has more rows, even in whole tiles.
INLINE i64 tallest_block(const struct linear_job *job) {
    return ROUND_UP(MIN(job->most_rows, job->call->count), TILE_ROWS);
}

// The calling thread's scratch memory, or NULL, with which the whole job fails.
INLINE void *job_scratch(const struct linear_job *job, i64 bytes) {
    void *memory = scratch(bytes);
    if (!memory) *job->out_of_memory = true;
    return memory;
}

// Bias, activation, gate and residual, for sums [rows][STRIP] that give `width` columns.
INLINE void finish_rows(enum activation activation, bool gated, i64 width,
                        const struct linear *call, i64 first_place, int rows, i64 strip,
                        const float *sums) {
    const float *bias = call->weight.bias ? call->weight.bias + strip * STRIP : NULL;
    const i64 first = strip * STRIP >> gated;
    for (int i = 0; i < rows; i++, sums += STRIP) {
        const i64 row = row_at(call, first_place + i);
        float *out = row_of(call->out, row) + first;
        const float *residual = call->residual.data ? row_of(call->residual, row) + first : NULL;
        for (i64 j = 0; j < width; j += LANES) {
            i64 at = gated ? j + (j & -PANEL) : j;
            vec y =
                activated(activation, bias ? load(sums + at) + load(bias + at) : load(sums + at));
            at += PANEL;
            if (gated) y *= bias ? load(sums + at) + load(bias + at) : load(sums + at);
            if (residual) y += load_some(residual + j, width - j, 0);
            store_some(out + j, width - j, y);
        }
    }
}

static void finish_strip(const struct linear *call, i64 first_place, int rows, i64 strip,
                         const float *sums) {
    const bool gated = call->weight.gated;
    const i64 width = MIN(STRIP >> gated, call->weight.columns - (strip * STRIP >> gated));
    const enum activation activation = call->activation;
    // The usual cases get loops without a branch on the activation or the width.
    if (activation == IDENTITY && width == STRIP)
        finish_rows(IDENTITY, false, STRIP, call, first_place, rows, strip, sums);
    else if (activation == GELU_TANH && width == STRIP)
        finish_rows(GELU_TANH, false, STRIP, call, first_place, rows, strip, sums);
    else if (activation == SILU && gated && width == STRIP / 2)
        finish_rows(SILU, true, STRIP / 2, call, first_place, rows, strip, sums);
    else
        finish_rows(activation, gated, width, call, first_place, rows, strip, sums);
}

// Fetches what `finish_strip` will touch. Its rows lie too far apart for the CPU to foresee.
INLINE void prefetch_results(const struct linear *call, i64 first_place, int rows, i64 strip) {
    const i64 width = STRIP >> call->weight.gated;
    const bool apart = call->residual.data && call->residual.data != call->out.data;
    for (int i = 0; i < rows; i++) {
        const i64 row = row_at(call, first_place + i);
        for (i64 j = strip * width; j < (strip + 1) * width; j += PANEL) {
            __builtin_prefetch(row_of(call->out, row) + j, 1, 2);
            if (apart) __builtin_prefetch(row_of(call->residual, row) + j, 0, 2);
        }
    }
}

static bool groups_fit(struct groups groups, i64 pairs) {
    i64 total = 0;
    for (i64 expert = 0; expert < groups.experts; total += groups.counts[expert++])
        if (groups.counts[expert] < 0) return false;
    for (i64 place = 0; place < pairs; place++)
        if (groups.order[place] < 0 || groups.order[place] >= pairs) return false;
    return total == pairs;
}

// A block stays in half of L2 while the weight streams past. If there are rows enough, the blocks
// come to a multiple of `shares`.
static i64 most_block_rows(const struct linear *call, i64 stride, int shares) {
    const i64 most = MAX(MIN_BLOCK_ROWS, l2_bytes / 2 / (stride * (i64)sizeof(float)));
    const i64 even = CEIL_DIV(call->count, ROUND_UP(CEIL_DIV(call->count, most), MAX(shares, 1)));
    return call->groups.order || even < MIN_BLOCK_ROWS ? most : even;
}

static enum status linear_in_shares(work_fn *work, const struct linear *call, int shares,
                                    int threads) {
    if (!call->count) return DONE;
    if (call->groups.order && !groups_fit(call->groups, call->count)) return BAD_INDEX;
    atomic_bool out_of_memory = false;
    struct linear_job job = {call, .out_of_memory = &out_of_memory};
    i64 depth = call->weight.depth;
    job.strips = panel_count(&call->weight) / STRIP_PANELS;
    job.terms = stored_as(&call->weight) == BF16_PAIRS ? CEIL_DIV(depth, 2) : depth;
    job.stride = ROUND_UP(job.terms, 32) + 16; // an odd number of lines spreads over cache sets
    job.most_rows = most_block_rows(call, job.stride, shares);
    i64 blocks = 0;
    for (i64 group = 0; group < MAX(call->groups.experts, 1); group++)
        blocks += block_count(&job, group_rows(call, group));
    parallel(work, &job, blocks * job.strips, threads);
    return out_of_memory ? OUT_OF_MEMORY : DONE;
}

// With a share of the blocks each, threads have equal work and copy only their own rows. But each
// then reads the whole weight, which AMX multiplies too fast for.
static enum status linear(work_fn *work, const struct linear *call, int threads) {
    return linear_in_shares(work, call, threads, threads);
}
