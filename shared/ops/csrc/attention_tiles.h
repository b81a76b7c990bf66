// Attention's two products, for a tile of queries and one split of the cache: queries times keys
// give scores, and shares times values give the result.
//
// With a cache in pairs, queries and shares are rounded to bfloat16 too.
#pragma once

enum {
    SPLIT = 256,
    SPLIT_PAGES = SPLIT / PANEL,
    // A tile may store whole panels past the last that was asked for.
    SCORE_STRIDE = SPLIT + MAX_TILE_PANELS * PANEL + PANEL,
    VALUE_STRIDE = MAX_HEAD_DIM + PANEL,
    QUERY_STRIDE = MAX_HEAD_DIM + PANEL,
};

// One split of one KV head of a sequence.
struct split {
    i64 start;
    const char *blocks[SPLIT_PAGES + MAX_TILE_PANELS];
};

// What a tile reads of a split. The first to do so finds nothing in the CPU's caches, and gets
// `following`: it fetches the values while it scores, and the following keys while it weighs.
struct reading {
    const struct split *split, *following;
    i64 first, end, head_dim;
};

// Scores [rows][SCORE_STRIDE], for whole pages.
INLINE void score_tile(enum dtype dtype, int rows, bool fetching, struct reading reading,
                       const float *queries, float *scores) {
    const char *const *blocks = reading.split->blocks;
    const i64 keys = bytes_of_panel(dtype, reading.head_dim);
    struct tile tile = {queries, QUERY_STRIDE, .pace = CACHE_LINE};
    for (i64 page = reading.first / PANEL; page * PANEL < reading.end; page += TILE_PANELS(rows)) {
        tile_sums sums;
        UNROLLED(p, TILE_PANELS(rows)) {
            tile.panels[p] = blocks[page + p];
            tile.next[p] = reading.following ? blocks[page + p] + keys : blocks[page + p + 1];
        }
        clear_sums(rows, sums);
        accumulate(dtype, rows, fetching, tile, 0, reading.head_dim / word_terms(dtype), sums);
        store_sums(rows, sums, scores + page * PANEL, SCORE_STRIDE);
    }
}

// Adds one token of a page in pairs, without the other one in its words.
INLINE void add_half_pair(int rows, struct tile tile, i64 token, tile_sums sums) {
    vec halves[MAX_TILE_PANELS][PARTS];
    advance(BF16_PAIRS, rows, &tile, token / 2);
    UNROLLED(p, TILE_PANELS(rows)) {
        UNROLLED(j, PARTS)
            halves[p][j] =
                (vec)((bits)load_part(BF16_PAIRS, tile.panels[p], j) & 0xFFFFu << token % 2 * 16);
        tile.panels[p] = (const char *)halves[p];
    }
    add_term(BF16_PAIRS, rows, &tile, 0, sums);
}

INLINE void add_part_of_page(enum dtype dtype, int rows, struct tile tile, i64 first, i64 end,
                             tile_sums sums) {
    const int terms = word_terms(dtype);
    if (first % terms) add_half_pair(rows, tile, first, sums);
    accumulate(dtype, rows, true, tile, CEIL_DIV(first, terms), end / terms, sums);
    if (end % terms) add_half_pair(rows, tile, end - 1, sums);
}

// Shares times values, into [rows][VALUE_STRIDE]. It reads no token outside the range, since
// zero times a stale NaN is NaN.
INLINE void value_tile(enum dtype dtype, int rows, bool fetching, struct reading reading,
                       const float *shares, float *values) {
    const char *const *blocks = reading.split->blocks;
    const i64 bytes = bytes_of_panel(dtype, PANEL), keys = bytes_of_panel(dtype, reading.head_dim);
    const i64 panels = CEIL_DIV(reading.head_dim, PANEL);
    struct tile tile = {.stride = SCORE_STRIDE, .pace = CACHE_LINE};
    for (i64 panel = 0; panel < panels; panel += TILE_PANELS(rows)) {
        tile_sums sums;
        clear_sums(rows, sums);
        for (i64 at = reading.first & -PANEL, page = at / PANEL; at < reading.end;
             at += PANEL, page++) {
            UNROLLED(p, TILE_PANELS(rows)) {
                i64 offset = MIN(panel + p, panels - 1) * bytes;
                tile.panels[p] = blocks[page] + keys + offset;
                tile.next[p] = offset + (reading.following ? reading.following->blocks[page]
                                                           : blocks[page + 2] + keys);
            }
            tile.rows = shares + at / word_terms(dtype);
            if (at >= reading.first && at + PANEL <= reading.end)
                accumulate(dtype, rows, fetching, tile, 0, PANEL / word_terms(dtype), sums);
            else
                add_part_of_page(dtype, rows, tile, MAX(0, reading.first - at),
                                 MIN(PANEL, reading.end - at), sums);
        }
        store_sums(rows, sums, values + panel * PANEL, VALUE_STRIDE);
    }
}

// Most tiles of a prompt are full, and come after one that has fetched their split.
#define SPECIALISE_FETCHING(function, dtype, rows, reading, ...)                                   \
    if (rows == TILE_ROWS && !reading->following)                                                  \
        function(dtype, TILE_ROWS, false, *reading, __VA_ARGS__);                                  \
    else                                                                                           \
        SPECIALISE_ROWS(function, dtype, rows, true, *reading, __VA_ARGS__)

#define SPECIALISE_CACHE(function, dtype, ...)                                                     \
    if (dtype == F32) {                                                                            \
        SPECIALISE_FETCHING(function, F32, __VA_ARGS__)                                            \
    } else if (dtype == F16) {                                                                     \
        SPECIALISE_FETCHING(function, F16, __VA_ARGS__)                                            \
    } else if (is_paired(dtype)) {                                                                 \
        SPECIALISE_FETCHING(function, BF16_PAIRS, __VA_ARGS__)                                     \
    } else {                                                                                       \
        SPECIALISE_FETCHING(function, BF16, __VA_ARGS__)                                           \
    }

static __attribute__((noinline)) void score(enum dtype dtype, int rows,
                                            const struct reading *reading, const float *queries,
                                            float *scores) {
    SPECIALISE_CACHE(score_tile, dtype, rows, reading, queries, scores)
}

static __attribute__((noinline)) void weigh(enum dtype dtype, int rows,
                                            const struct reading *reading, const float *shares,
                                            float *values) {
    SPECIALISE_CACHE(value_tile, dtype, rows, reading, shares, values)
}

// Stores two vectors from term `at` on, in the form in which a tile multiplies them with the cache.
INLINE void store_operand(bool paired, float *row, i64 at, vec first, vec second) {
#ifdef MULTIPLIES_PAIRS
    if (paired) return store(row + at / 2, round_to_pairs(first, second));
#endif
    (void)paired, store(row + at, first), store(row + at + LANES, second);
}

// Turns scores into shares, between multiples of WAYS vectors, and returns their sum.
INLINE float exponentiate(bool paired, float *scores, i64 from, i64 to, float top) {
    vec totals[PARTS] = {0};
    for (i64 i = from; i < to; i += WAYS * LANES) {
        vec shares[WAYS];
        UNROLLED(w, WAYS) shares[w] = load(scores + i + w * LANES) - top;
        raise_two(shares, WAYS);
        UNROLLED(w, WAYS) totals[w % PARTS] += shares[w];
        UNROLLED(w, WAYS / 2)
            store_operand(paired, scores, i + 2 * w * LANES, shares[2 * w], shares[2 * w + 1]);
    }
    return sum_of_parts(totals);
}
