// Linear layers. A task is a block of rows times a strip of panels, over the whole depth.
// Experts' rows come in groups, each with a weight of its own. A plain layer's are one group.
#pragma once

enum {
    STRIP = STRIP_PANELS * PANEL,
    BLOCK_BYTES = 256 * 1024, // of input rows, which stay in L2 while the weight streams past
    MIN_BLOCK_ROWS = 8 * TILE_ROWS,
    NEAR_BYTES = 1024,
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

// Each thread works from a copy of its rows, in the form that it multiplies.
static void copy_block(const struct linear_job *job, struct block block, float *copy) {
    const struct linear *call = job->call;
    const i64 depth = call->weight.depth;
    for (i64 i = 0; i < block.rows; i++, copy += job->stride) {
        const float *x = input_at(call, block.first + i);
#ifdef MULTIPLIES_PAIRS
        if (stored_as(&call->weight) == BF16_PAIRS) {
            for (i64 k = 0; k < depth; k += 2 * LANES)
                store(copy + k / 2, round_to_pairs(load_some(x + k, depth - k, 0),
                                                   load_some(x + k + LANES, depth - k - LANES, 0)));
            continue;
        }
#endif
        memcpy(copy, x, depth * sizeof(float));
    }
}

// `tile` describes the strip's first panel, from which the others follow.
INLINE void strip_sums(enum dtype dtype, int rows, struct tile tile, i64 terms, float *out) {
    const char *strip = tile.panels[0], *next = tile.next[0];
    const i64 bytes = ROUND_UP(terms * PANEL * size_of(dtype), 2 * PANEL * (dtype == F32 ? 4 : 2));
    for (int first = 0; first < STRIP_PANELS; first += TILE_PANELS(rows)) {
        tile_sums sums;
        UNROLLED(p, TILE_PANELS(rows)) {
            tile.panels[p] = strip + (first + p) * bytes;
            tile.next[p] = next + (first + p) * (bytes / CACHE_LINE) * tile.pace;
        }
        clear_sums(rows, sums);
        accumulate(dtype, rows, tile, 0, terms, sums);
        store_sums(rows, sums, out + first * PANEL, STRIP);
    }
}

static __attribute__((noinline)) void
multiply_strip(enum dtype dtype, int rows, const struct tile *tile, i64 terms, float *out) {
#ifdef MULTIPLIES_PAIRS
    if (dtype == BF16_PAIRS) {
        SPECIALISE_ROWS(strip_sums, BF16_PAIRS, rows, *tile, terms, out);
        return;
    }
#endif
    SPECIALISE(strip_sums, dtype, rows, *tile, terms, out);
}

// Bias, activation, gate and residual, for a tile's sums [rows][STRIP].
static void finish_strip(const struct linear *call, i64 first_place, int rows, i64 strip,
                         const float *sums) {
    const bool gated = call->weight.gated;
    const enum activation activation = call->activation;
    const float *bias = call->weight.bias ? call->weight.bias + strip * STRIP : NULL;
    const i64 first = strip * STRIP >> gated;
    const i64 width = MIN(STRIP >> gated, call->weight.columns - first);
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

static void linear_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct weight *weight = &job->call->weight;
    const i64 bytes = panel_bytes(weight), whole = ROUND_UP(panel_count(weight), 4) * bytes;
    const i64 most_rows = ROUND_UP(MIN(job->most_rows, job->call->count), TILE_ROWS);
    float *copy = scratch(most_rows * job->stride * sizeof(float));
    if (!copy) {
        *job->out_of_memory = true;
        return;
    }
    i64 copied = -1;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (copied != index) copy_block(job, block = find_block(job, copied = index), copy);
        // One or two rows only wait for memory, and do best prefetching just ahead. More rows
        // take turns, tile by tile, at prefetching the next strip, so that memory is never idle.
        const i64 rows = block.rows, tiles = CEIL_DIV(rows, TILE_ROWS);
        const char *panels = weight->data + block.group * whole + strip * STRIP_PANELS * bytes;
        struct tile tile = {
            .stride = job->stride,
            .panels = {panels},
            .next = {panels + (rows <= 2 ? NEAR_BYTES : STRIP_PANELS * bytes)},
            .pace = CEIL_DIV(CACHE_LINE, tiles),
        };
        for (i64 row = 0, height; row < rows;
             row += height, tile.next[0] += STRIP_PANELS * bytes / tiles) {
            _Alignas(64) float sums[TILE_ROWS * STRIP];
            height = tile_height(rows - row);
            tile.rows = copy + row * job->stride;
            multiply_strip(stored_as(weight), height, &tile, job->terms, sums);
            finish_strip(job->call, block.first + row, height, strip, sums);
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

static enum status linear(work_fn *work, const struct linear *call, int threads) {
    if (!call->count) return DONE;
    if (call->groups.order && !groups_fit(call->groups, call->count)) return BAD_INDEX;
    atomic_bool out_of_memory = false;
    struct linear_job job = {call, .out_of_memory = &out_of_memory};
    i64 depth = call->weight.depth;
    job.strips = panel_count(&call->weight) / STRIP_PANELS;
    job.terms = stored_as(&call->weight) == BF16_PAIRS ? CEIL_DIV(depth, 2) : depth;
    job.stride = ROUND_UP(job.terms, 32) + 16; // an odd number of lines spreads over cache sets
    job.most_rows = MAX(MIN_BLOCK_ROWS, BLOCK_BYTES / (job.stride * (i64)sizeof(float)));
    i64 blocks = 0;
    for (i64 group = 0; group < MAX(call->groups.experts, 1); group++)
        blocks += block_count(&job, group_rows(call, group));
    parallel(work, &job, blocks * job.strips, threads);
    return out_of_memory ? OUT_OF_MEMORY : DONE;
}
