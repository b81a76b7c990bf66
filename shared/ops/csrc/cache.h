// The KV cache. Keys and values both lie as panels, so that attention is two tile products.
// In pairs, a word holds two consecutive terms: numbers of a key, or the values of two tokens.
#pragma once

// How many of a product's terms lie in one word of a panel.
INLINE int word_terms(enum dtype dtype) { return 1 + is_paired(dtype); }

INLINE i64 bytes_of_panel(enum dtype dtype, i64 depth) {
    return depth * PANEL * size_of(dtype) / word_terms(dtype);
}

INLINE char *block_of(const struct cache *cache, i64 kv_head, i64 page) {
    return cache->data + kv_head * cache->head_bytes + page * cache->page_bytes;
}

INLINE const int32_t *pages_of(const struct rows *rows, i64 row) {
    return rows->page_table + rows->slots[row] * rows->table_stride;
}

INLINE bool is_padding(const struct rows *rows, i64 row) { return rows->slots[row] == -1; }

// Whether the row's positions from `first` to `last` lie in the page table, on pages that exist.
static bool is_mapped(const struct cache *cache, const struct rows *rows, i64 row, i64 first,
                      i64 last) {
    if (rows->slots[row] < 0 || rows->slots[row] >= rows->table_slots) return false;
    if (first < 0 || first > last || last / PANEL >= rows->table_pages) return false;
    const int32_t *pages = pages_of(rows, row);
    bool mapped = true;
    for (i64 i = first / PANEL; i <= last / PANEL; i++)
        mapped &= pages[i] >= 0 && pages[i] < cache->pages;
    return mapped;
}

INLINE uint32_t bits_of(float x) {
    uint32_t u;
    memcpy(&u, &x, sizeof u);
    return u;
}

// Both round to nearest, ties to even.
INLINE bits to_bf16(vec x) {
    const bits u = (bits)x, number = (bits)(x == x);
    return ((u + 0x7FFF + (u >> 16 & 1)) >> 16 & number) | (0x7FC0 & ~number);
}

INLINE uint16_t to_f16(float x) {
    float size = __builtin_fabsf(x);
    uint32_t u = bits_of(size), sign = bits_of(x) >> 16 & 0x8000;
    if (!(size < 65520)) return sign | (x != x ? 0x7E00 : 0x7C00);
    if (size < 0x1p-14f) return sign | (bits_of(size + 0.5f) - bits_of(0.5f));
    return sign | (u - (112u << 23) + 0xFFF + (u >> 13 & 1)) >> 13;
}

INLINE bits rounds_to_finite(enum dtype dtype, vec x) {
    const float limit = dtype == F32 ? __builtin_inff() : dtype == F16 ? 65520 : 0x1.ffp127f;
    return (bits)((vec)((bits)x & 0x7FFFFFFF) < splat(limit));
}

// Rounds a head to the dtype, with zeros up to a whole panel. Each number gets a word.
// Where the head's value in `v` would not be finite, the number is `instead`.
INLINE void narrow(enum dtype dtype, const float *x, const float *v, float instead, i64 count,
                   uint32_t *out) {
    for (i64 d = 0; d < ROUND_UP(count, PANEL); d += LANES) {
        const bits finite = rounds_to_finite(dtype, load_some(v + d, count - d, 0));
        const bits given = (bits)load_some(x + d, count - d, 0);
        const vec some = (vec)((given & finite) | ((bits)splat(instead) & ~finite));
        store(out + d, dtype == F32 || dtype == F16 ? some : (vec)to_bf16(some));
        if (dtype == F16) UNROLLED(i, LANES) out[d + i] = to_f16(some[i]);
    }
}

// Stores nothing else: in pairs, the word's other half may be another thread's.
INLINE void put(enum dtype dtype, char *panel, i64 term, i64 column, uint32_t number) {
    const i64 place = dtype == BF16_PAIRS ? ((term >> 1) * PANEL + column) * 2 + (term & 1)
                                          : term * PANEL + place_of(dtype, column);
    if (dtype == F32)
        ((uint32_t *)panel)[place] = number;
    else
        ((uint16_t *)panel)[place] = number;
}

// A value that is not finite is stored as 0, and its key as NaN. So the rows that see the token get
// NaN, and their neighbours in a tile, which give it a share of zero, do not.
INLINE void write_head(enum dtype dtype, i64 n, char *keys, i64 token, const float *k,
                       const float *v) {
    uint32_t numbers[MAX_HEAD_DIM];
    narrow(dtype, k, v, __builtin_nanf(""), n, numbers);
    for (i64 d = 0; d < n; d += word_terms(dtype))
        UNROLLED(half, word_terms(dtype)) put(dtype, keys, d + half, token, numbers[d + half]);
    narrow(dtype, v, v, 0, n, numbers);
    char *values = keys + bytes_of_panel(dtype, n);
    for (i64 d = 0; d < n; d += PANEL, values += bytes_of_panel(dtype, PANEL))
        UNROLLED(j, PANEL) put(dtype, values, token, j, numbers[d + j]);
}

INLINE void prefetch_floats(const float *x, i64 count) {
    for (i64 i = 0; i < count; i += CACHE_LINE / sizeof *x) __builtin_prefetch(x + i, 0, 2);
}

// A task is one head of PANEL rows. In a prompt they share a block, which then stays in L1.
static void write_kv_task(const void *argument, i64 task) {
    const struct write_kv *call = argument;
    const struct cache *cache = &call->cache;
    const i64 head = task % cache->kv_heads, first = task / cache->kv_heads * PANEL;
    const i64 n = cache->head_dim;
    for (i64 row = first; row < MIN(first + PANEL, call->count); row++) {
        if (is_padding(&call->rows, row)) continue;
        const i64 position = call->rows.positions[row], token = position % PANEL;
        char *block = block_of(cache, head, pages_of(&call->rows, row)[position / PANEL]);
        const float *k = row_of(call->k, row) + head * n, *v = row_of(call->v, row) + head * n;
        prefetch_floats(k + n, n), prefetch_floats(v + n, n); // for the next task
        if (cache->dtype == F32) write_head(F32, n, block, token, k, v);
        if (cache->dtype == F16) write_head(F16, n, block, token, k, v);
        if (cache->dtype == BF16) write_head(BF16, n, block, token, k, v);
        if (is_paired(cache->dtype)) write_head(BF16_PAIRS, n, block, token, k, v);
    }
}

static enum status write_kv(const struct write_kv *call, int threads) {
    const struct cache *cache = &call->cache;
    for (i64 row = 0; row < call->count; row++) {
        i64 position = call->rows.positions[row];
        if (!is_padding(&call->rows, row) && !is_mapped(cache, &call->rows, row, position, position))
            return BAD_INDEX;
    }
    return for_rows(write_kv_task, call, CEIL_DIV(call->count, PANEL) * cache->kv_heads,
                    8 * MIN(call->count, PANEL) * cache->head_dim, threads);
}
