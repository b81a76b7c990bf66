// The one matrix product that linear layers and attention are made of: a few rows times a few
// panels, with the sums in registers. Each sum has one accumulator and takes its terms in order,
// so the shape of the tile around it cannot change its bits.
#pragma once

enum { TILE_ROWS = 6, MAX_TILE_PANELS = 4, CACHE_LINE = 64, UNROLL = 4 };

// Both operands. A panel is [depth][PANEL] of some dtype.
struct tile {
    const float *rows;
    i64 stride;
    const char *panels[MAX_TILE_PANELS];
    // For every cache line that is read from a panel, one is prefetched from its `next`, which then
    // moves on by `pace` bytes.
    const char *next[MAX_TILE_PANELS];
    i64 pace;
};

typedef vec tile_sums[TILE_ROWS][MAX_TILE_PANELS * PARTS];

// Never where the instructions for pairs are missing, so that no code for them is made there.
INLINE bool is_paired(enum dtype dtype) {
#ifdef MULTIPLIES_PAIRS
    return dtype == BF16_PAIRS;
#else
    return (void)dtype, false;
#endif
}

// Where column `j` lies in a panel's row. In bfloat16, two vectors share their 32-bit words: a
// shift gives one and a mask the other.
INLINE i64 place_of(enum dtype dtype, i64 j) {
    if (dtype != BF16 || PARTS == 1) return j;
    return j / (2 * LANES) * (2 * LANES) + j % LANES * 2 + j / LANES % 2;
}

INLINE vec load_part(enum dtype dtype, const char *panel_row, int part) {
    if (dtype == F16) return widen_f16(panel_row + part * LANES * 2);
    if (dtype != BF16) return load(panel_row + part * sizeof(vec));
#if LANES == 16
    return widen_bf16(panel_row);
#else
    bits words = (bits)load(panel_row + part / 2 * sizeof(vec));
    return (vec)(part % 2 ? words & 0xFFFF0000 : words << 16);
#endif
}

INLINE vec multiply_add(enum dtype dtype, vec a, vec b, vec sum) {
    (void)dtype;
#ifdef MULTIPLIES_PAIRS
    if (dtype == BF16_PAIRS) return fused_pairs(a, b, sum);
#endif
#if LANES == 8
    // A tile takes all 16 registers, and left to choose, compilers move sums around and spill.
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return fused(a, b, sum);
#endif
}

INLINE void add_term(enum dtype dtype, int rows, const struct tile *tile, int k, tile_sums sums) {
    vec columns[MAX_TILE_PANELS * PARTS];
    UNROLLED(j, TILE_PANELS(rows) * PARTS)
        columns[j] =
            load_part(dtype, tile->panels[j / PARTS] + k * PANEL * size_of(dtype), j % PARTS);
    UNROLLED(i, rows) {
        vec x = splat(tile->rows[i * tile->stride + k]);
        UNROLLED(j, TILE_PANELS(rows) * PARTS)
            sums[i][j] = multiply_add(dtype, x, columns[j], sums[i][j]);
    }
}

INLINE void advance(enum dtype dtype, int rows, struct tile *tile, i64 terms) {
    tile->rows += terms;
    __asm__("" : "+r"(tile->rows)); // or the compiler keeps a pointer for every row and term
    UNROLLED(p, TILE_PANELS(rows)) tile->panels[p] += terms * PANEL * size_of(dtype);
}

// Adds the terms from `first` up to `end`, and prefetches only if `fetching`. That, `dtype` and
// `rows` must be constants: see SPECIALISE.
INLINE void accumulate(enum dtype dtype, int rows, bool fetching, struct tile tile, i64 first,
                       i64 end, tile_sums sums) {
    const int terms_per_line = CACHE_LINE / (PANEL * size_of(dtype));

    advance(dtype, rows, &tile, first);
    i64 left = end - first;
    for (; left >= UNROLL; left -= UNROLL, advance(dtype, rows, &tile, UNROLL)) {
        UNROLLED(k, UNROLL) {
            if (fetching && k % terms_per_line == 0) {
                UNROLLED(p, TILE_PANELS(rows)) {
                    __builtin_prefetch(tile.next[p], 0, 2);
                    tile.next[p] += tile.pace;
                }
            }
            add_term(dtype, rows, &tile, k, sums);
        }
    }
    for (; left > 0; left--, advance(dtype, rows, &tile, 1)) add_term(dtype, rows, &tile, 0, sums);
}

INLINE void clear_sums(int rows, tile_sums sums) {
    UNROLLED(i, rows)
        UNROLLED(j, TILE_PANELS(rows) * PARTS) sums[i][j] = splat(0);
}

INLINE void store_sums(int rows, tile_sums sums, float *out, i64 stride) {
    UNROLLED(i, rows)
        UNROLLED(j, TILE_PANELS(rows) * PARTS) store(out + i * stride + j * LANES, sums[i][j]);
}

// The height of the next tile, such that the last ones are not left with too few sums to keep
// the multipliers busy: 16 rows become 6, 5 and 5.
INLINE int tile_height(i64 rows_left) {
    return CEIL_DIV(rows_left, CEIL_DIV(rows_left, TILE_ROWS));
}

// Calls function(dtype, rows, ...) with the first two as constants.
#define SPECIALISE_ROWS(function, dtype, rows, ...)                                                \
    switch (rows) {                                                                                \
    case 1: function(dtype, 1, __VA_ARGS__); break;                                                \
    case 2: function(dtype, 2, __VA_ARGS__); break;                                                \
    case 3: function(dtype, 3, __VA_ARGS__); break;                                                \
    case 4: function(dtype, 4, __VA_ARGS__); break;                                                \
    case 5: function(dtype, 5, __VA_ARGS__); break;                                                \
    default: function(dtype, 6, __VA_ARGS__);                                                      \
    }

#define SPECIALISE(function, dtype, rows, ...)                                                     \
    switch (dtype) {                                                                               \
    case F32: SPECIALISE_ROWS(function, F32, rows, __VA_ARGS__) break;                             \
    case F16: SPECIALISE_ROWS(function, F16, rows, __VA_ARGS__) break;                             \
    default: SPECIALISE_ROWS(function, BF16, rows, __VA_ARGS__)                                    \
    }
