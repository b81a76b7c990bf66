// Products of many rows with AVX-512. All of a block's tiles cross one chunk of the depth before
// the next, so weights are widened once, and take little of L2 from the rows however deep they are.
// A sum rests in memory between chunks, and still takes its terms in order.
#pragma once

enum { LINE_TERMS = CACHE_LINE / sizeof(float) };

// Pairs need no widening, and with few tiles they only wait for memory.
INLINE bool takes_chunks(const struct linear_job *job, struct block block) {
    const int few_tiles = stored_as(&job->call->weight) == BF16_PAIRS ? 5 : 2;
    return LANES == 16 && job->terms && block.rows > few_tiles * TILE_ROWS;
}

// Chunks are about equal, and one of a strip takes up to an eighth of L2.
INLINE i64 chunk_terms(const struct linear_job *job) {
    const i64 most = MAX(l2_bytes / 8 / (STRIP * (i64)sizeof(float)), LINE_TERMS);
    return ROUND_UP(CEIL_DIV(job->terms, CEIL_DIV(job->terms, most)), LINE_TERMS);
}

// In floats: a widened chunk, and the sums of that many rows.
INLINE i64 chunk_scratch(const struct linear_job *job, i64 rows) {
    return takes_chunks(job, (struct block){.rows = rows}) ? (chunk_terms(job) + rows) * STRIP : 0;
}

// The first tile is a full one, and the others have at least three rows.
INLINE int chunk_tile_height(i64 row, i64 rows) { return row ? tile_height(rows - row) : TILE_ROWS; }

// The copy is [chunks][tiles][lines][rows][LINE_TERMS], which is the order in which it is read.
static void copy_chunks(const struct linear_job *job, struct block block, float *copy) {
    const enum dtype dtype = stored_as(&job->call->weight);
    const i64 depth = job->call->weight.depth, terms = ROUND_UP(job->terms, LINE_TERMS);
    const i64 step = chunk_terms(job);
    for (i64 row = 0, height; row < block.rows; row += height) {
        height = chunk_tile_height(row, block.rows);
        for (i64 i = 0; i < height; i++) {
            const float *x = input_at(job->call, block.first + row + i);
            for (i64 first = 0; first < terms; first += step) {
                const i64 count = MIN(step, terms - first);
                float *to = copy + first * block.rows + row * count + i * LINE_TERMS;
                for (i64 k = 0; k < count; k += LINE_TERMS)
                    store(to + k * height, load_terms(dtype, x, first + k, depth));
            }
        }
    }
}

struct chunk {
    const char *panels;
    i64 panel_bytes, terms;
    float *widened; // [STRIP_PANELS][terms][PANEL]
    bool is_first;  // so the sums start from zero
    // The tiles take turns at prefetching the next chunk: with every UNROLL terms, a line or two
    // of each panel, after which `next` moves on by `pace` bytes.
    const char *next;
    i64 next_panel_bytes, pace;
};

// Weights of 16 bits are also left in `widened`. On Intel's cores, widening takes the ports that
// multiply, so only one tile does it.
INLINE void add_chunk_term(enum dtype dtype, int rows, const float *x, const struct chunk *chunk,
                           int k, tile_sums sums) {
    vec columns[STRIP_PANELS];
    UNROLLED(p, STRIP_PANELS) {
        const char *panel = chunk->panels + p * chunk->panel_bytes;
        columns[p] = load_part(dtype, panel + k * PANEL * size_of(dtype), 0);
        if (size_of(dtype) == 2) store(chunk->widened + (p * chunk->terms + k) * PANEL, columns[p]);
    }
    UNROLLED(i, rows) {
        const vec term = splat(x[i * LINE_TERMS + k]);
        UNROLLED(p, STRIP_PANELS) sums[i][p] = multiply_add(dtype, term, columns[p], sums[i][p]);
    }
}

INLINE void skip_terms(enum dtype dtype, struct chunk *chunk, int terms) {
    chunk->panels += terms * PANEL * size_of(dtype), chunk->widened += terms * PANEL;
    __asm__("" : "+r"(chunk->panels), "+r"(chunk->next)); // as in `advance`
}

// Goes on with the sums in `out` [rows][STRIP].
INLINE void chunk_sums(enum dtype dtype, int rows, const float *x, struct chunk chunk, float *out) {
    tile_sums sums;
    clear_sums(rows, sums);
    if (!chunk.is_first)
        UNROLLED(i, rows)
            UNROLLED(p, STRIP_PANELS) sums[i][p] = load(out + i * STRIP + p * PANEL);
    for (i64 lines = chunk.terms / LINE_TERMS; lines--; x += (rows - 1) * LINE_TERMS) {
        for (const float *end = x + LINE_TERMS; x < end; x += UNROLL) {
            UNROLLED(p, STRIP_PANELS)
                __builtin_prefetch(chunk.next + p * chunk.next_panel_bytes, 0, 2);
            if (chunk.pace > CACHE_LINE)
                UNROLLED(p, STRIP_PANELS)
                    __builtin_prefetch(chunk.next + p * chunk.next_panel_bytes + CACHE_LINE, 0, 2);
            chunk.next += chunk.pace;
            UNROLLED(k, UNROLL) add_chunk_term(dtype, rows, x, &chunk, k, sums);
            skip_terms(dtype, &chunk, UNROLL);
        }
    }
    for (i64 left = chunk.terms % LINE_TERMS; left--; skip_terms(dtype, &chunk, 1))
        add_chunk_term(dtype, rows, x++, &chunk, 0, sums);
    store_sums(rows, sums, out, STRIP);
}

#define SPECIALISE_TALL(dtype, rows, ...)                                                          \
    switch (rows) {                                                                                \
    case 3: chunk_sums(dtype, 3, __VA_ARGS__); break;                                              \
    case 4: chunk_sums(dtype, 4, __VA_ARGS__); break;                                              \
    case 5: chunk_sums(dtype, 5, __VA_ARGS__); break;                                              \
    default: chunk_sums(dtype, 6, __VA_ARGS__);                                                    \
    }

static __attribute__((noinline)) void cross_chunk(enum dtype dtype, int rows, const float *x,
                                                  const struct chunk *chunk, float *sums) {
    switch (dtype) {
#ifdef MULTIPLIES_PAIRS
    case BF16_PAIRS: SPECIALISE_TALL(BF16_PAIRS, rows, x, *chunk, sums) break;
#else
    case BF16: chunk_sums(BF16, TILE_ROWS, x, *chunk, sums); break;
#endif
    case F16: chunk_sums(F16, TILE_ROWS, x, *chunk, sums); break;
    default: SPECIALISE_TALL(F32, rows, x, *chunk, sums)
    }
}

// One task. `following` is the strip of the next, and `memory` is of `chunk_scratch`.
static void multiply_in_chunks(const struct linear_job *job, struct block block, i64 strip,
                               const char *panels, const char *following, const float *x,
                               float *memory) {
    const struct linear *call = job->call;
    const enum dtype stored = stored_as(&call->weight);
    const i64 bytes = panel_bytes(&call->weight), term_bytes = PANEL * size_of(stored);
    const i64 step = chunk_terms(job), tiles = CEIL_DIV(block.rows, TILE_ROWS);
    float *const sums = memory + step * STRIP;
    for (i64 first = 0; first < job->terms; first += step) {
        const i64 terms = MIN(step, job->terms - first);
        const bool is_last = first + terms == job->terms;
        enum dtype dtype = stored;
        struct chunk chunk = {
            .panels = panels + first * term_bytes,
            .panel_bytes = bytes,
            .terms = terms,
            .widened = memory,
            .is_first = !first,
            .next = is_last ? following : panels + (first + step) * term_bytes,
            .next_panel_bytes = bytes,
            .pace = MIN(2 * CACHE_LINE, CEIL_DIV(UNROLL * term_bytes * step, tiles * terms)),
        };
        for (i64 row = 0, height; row < block.rows; row += height) {
            height = chunk_tile_height(row, block.rows);
            if (is_last) prefetch_results(call, block.first + row, height, strip);
            cross_chunk(dtype, height, x, &chunk, sums + row * STRIP);
            if (is_last) finish_strip(call, block.first + row, height, strip, sums + row * STRIP);
            x += height * ROUND_UP(terms, LINE_TERMS);
            chunk.next += terms / UNROLL * chunk.pace;
            if (size_of(dtype) == 2)
                dtype = F32, chunk.panels = (char *)memory, chunk.panel_bytes = terms * CACHE_LINE;
        }
    }
}
