// The KV cache. Keys and values both lie as panels, so that attention is two tile products.
#pragma once

INLINE i64 key_bytes(const struct cache *cache) {
    return cache->head_dim * PANEL * size_of(cache->dtype);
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
INLINE uint16_t to_bf16(float x) {
    uint32_t u = bits_of(x);
    return x != x ? 0x7FC0 : (u + 0x7FFF + (u >> 16 & 1)) >> 16;
}

INLINE uint16_t to_f16(float x) {
    float size = __builtin_fabsf(x);
    uint32_t u = bits_of(size), sign = bits_of(x) >> 16 & 0x8000;
    if (!(size < 65520)) return sign | (x != x ? 0x7E00 : 0x7C00);
    if (size < 0x1p-14f) return sign | (bits_of(size + 0.5f) - bits_of(0.5f));
    return sign | (u - (112u << 23) + 0xFFF + (u >> 13 & 1)) >> 13;
}

INLINE void put(enum dtype dtype, char *panels, i64 index, float x) {
    if (dtype == F32)
        ((float *)panels)[index] = x;
    else
        ((uint16_t *)panels)[index] = dtype == BF16 ? to_bf16(x) : to_f16(x);
}

INLINE void write_head(enum dtype dtype, const struct cache *cache, char *keys, i64 token,
                       const float *k, const float *v) {
    const i64 n = cache->head_dim;
    char *values = keys + key_bytes(cache);
    for (i64 d = 0; d < n; d++) put(dtype, keys, d * PANEL + place_of(dtype, token), k[d]);
    for (i64 d = 0; d < n; d += PANEL)
        UNROLLED(j, PANEL)
            put(dtype, values, (d + token) * PANEL + place_of(dtype, j), d + j < n ? v[d + j] : 0);
}

static void write_kv_row(const void *argument, i64 row) {
    const struct write_kv *call = argument;
    const struct cache *cache = &call->cache;
    i64 position = call->rows.positions[row], token = position % PANEL;
    if (is_padding(&call->rows, row)) return;
    for (i64 head = 0; head < cache->kv_heads; head++) {
        char *block = block_of(cache, head, pages_of(&call->rows, row)[position / PANEL]);
        const float *k = row_of(call->k, row) + head * cache->head_dim;
        const float *v = row_of(call->v, row) + head * cache->head_dim;
        switch (cache->dtype) {
        case F32: write_head(F32, cache, block, token, k, v); break;
        case F16: write_head(F16, cache, block, token, k, v); break;
        default: write_head(BF16, cache, block, token, k, v);
        }
    }
}

static enum status write_kv(const struct write_kv *call, int threads) {
    const struct cache *cache = &call->cache;
    for (i64 row = 0; row < call->count; row++) {
        i64 position = call->rows.positions[row];
        if (!is_padding(&call->rows, row) && !is_mapped(cache, &call->rows, row, position, position))
            return BAD_INDEX;
    }
    return for_rows(write_kv_row, call, call->count, 8 * cache->kv_heads * cache->head_dim,
                    threads);
}
