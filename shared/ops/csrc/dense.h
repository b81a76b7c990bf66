// Linear layers whose weights are floats.
#pragma once

#include "chunks.h"

enum { NEAR_BYTES = 1024 };

// Each thread works from a copy of its rows, in the form that it multiplies.
static void copy_block(const struct linear_job *job, struct block block, float *copy) {
    const struct linear *call = job->call;
    const i64 depth = call->weight.depth;
    for (i64 i = 0; i < block.rows; i++, copy += job->stride) {
        const float *x = input_at(call, block.first + i);
        if (is_paired(stored_as(&call->weight)))
            for (i64 k = 0; 2 * k < depth; k += LANES)
                store(copy + k, load_terms(BF16_PAIRS, x, k, depth));
        else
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
        accumulate(dtype, rows, true, tile, 0, terms, sums);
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

static void linear_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct weight *weight = &job->call->weight;
    const i64 bytes = panel_bytes(weight), whole = ROUND_UP(panel_count(weight), 4) * bytes;
    const i64 most_rows = tallest_block(job);
    const i64 copy_floats = most_rows * job->stride;
    float *copy = job_scratch(job, (copy_floats + chunk_scratch(job, most_rows)) * sizeof(float));
    if (!copy) return;
    i64 copied = -1;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (copied != index) {
            block = find_block(job, copied = index);
            (takes_chunks(job, block) ? copy_chunks : copy_block)(job, block, copy);
        }
        const char *panels = weight->data + block.group * whole + strip * STRIP_PANELS * bytes;
        if (takes_chunks(job, block)) {
            const char *following = panels + STRIP_PANELS * bytes;
            if (strip + 1 == job->strips && block.first + block.rows < job->call->count)
                following = weight->data + find_block(job, index + 1).group * whole;
            multiply_in_chunks(job, block, strip, panels, following, copy, copy + copy_floats);
            continue;
        }
        // One or two rows only wait for memory, and do best prefetching just ahead. More rows
        // take turns, tile by tile, at prefetching the next strip, so that memory is never idle.
        const i64 rows = block.rows, tiles = CEIL_DIV(rows, TILE_ROWS);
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
