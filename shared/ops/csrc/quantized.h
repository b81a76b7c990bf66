// Linear layers whose weights are codes. Each is widened to the float32 that it stands for, and
// then multiplied as in linear.h, so the result has the bits that float32 weights would give.
#pragma once

enum {
    VECTORS = STRIP / LANES,
    WORD_TERMS = 8, // the depth is padded to a multiple of this, as each group is one
    FEW_ROWS = LANES == 16 ? 4 : 2, // take weights straight from the registers that widened them
    CHUNK_TERMS = 128, // more rows share a widened copy of so many terms, which stays in L1
};

typedef int16_t halves __attribute__((vector_size(2 * LANES)));

// A strip of one expert's weight.
struct coded_strip {
    const char *codes;
    const float *scales;
    const uint32_t *zeros;
    i64 panel_bytes, groups, group_terms;
};

INLINE int code_bits(enum codes kind) { return kind == INT4 ? 4 : 8; }

// Of a panel, in a cache line.
INLINE int line_terms(enum codes kind) { return CACHE_LINE * 8 / PANEL / code_bits(kind); }

// The float in which bit `place` counts one. A code that is masked into it there needs neither
// a shift nor a conversion.
INLINE float carrier(int place) { return 1 << (23 - place); }

INLINE vec carried(bits words, int place, int width) {
    return (vec)((words & ((1u << width) - 1) << place) | (bits)splat(carrier(place)));
}

#if LANES == 8
// AVX2 lacks the registers, and the instruction, that make carriers cheap. It subtracts 4-bit zero
// points four at a time, in bytes, and converts each difference from the top of its lane.
INLINE vec widen_nibble(bits words, int k, bits zero_bytes, vec scale) {
    const __m256i codes = (__m256i)(words >> k % 2 * 4 & 0x0F0F0F0F);
    const bits byte = ((bits){0, 4, 8, 12, 0, 4, 8, 12} + k / 2) << 24 | 0x808080;
    const bits all = (bits)_mm256_sub_epi8(codes, (__m256i)zero_bytes);
    const bits one = k / 2 == 0   ? all << 24
                     : k / 2 == 3 ? all & 0xFF000000
                                  : (bits)_mm256_shuffle_epi8((__m256i)all, (__m256i)byte);
    return _mm256_cvtepi32_ps((__m256i)one) * scale;
}
#endif

// Term `k` of a line, for the columns of one vector.
INLINE vec widen_code(enum codes kind, const char *line, int part, int k, vec zero, vec scale) {
    if (kind == FP8) {
        // With its exponent's top bit clear, a half is an E4M3 over 256, subnormal ones included.
        halves pair, moved;
        memcpy(&pair, line + (k / 2 * PARTS + part) * sizeof pair, sizeof pair);
        moved = (k % 2 ? pair : pair << 8) >> 1 & (int16_t)0xBF80;
        return widen_f16((const char *)&moved) * scale;
    }
#if LANES == 8
    if (kind == INT4)
        return widen_nibble((bits)load(line + part * sizeof(vec)), k, (bits)zero, scale);
#endif
    const int first_bit = k * code_bits(kind), place = first_bit % 16;
    const bits words = (bits)load(line + part * sizeof(vec)) >> (first_bit - place);
    return (carried(words, place, code_bits(kind)) - (zero + carrier(place))) * scale;
}

// Of the strip's vector `j`. This and `group_zeros` also prefetch the same of the next strip.
INLINE vec group_scales(const struct coded_strip *strip, int j, i64 group) {
    const float *scales = strip->scales + (j / PARTS * strip->groups + group) * PANEL;
    __builtin_prefetch(scales + strip->groups * STRIP, 0, 2);
    return load(scales + j % PARTS * LANES);
}

INLINE vec group_zeros(const struct coded_strip *strip, int j, i64 group) {
    const i64 words = CEIL_DIV(strip->groups, 4);
    const uint32_t *zeros = strip->zeros + (j / PARTS * words + group / 4) * PANEL;
    __builtin_prefetch(zeros + words * STRIP, 0, 2);
    return carried((bits)load(zeros + j % PARTS * LANES) >> (int)(group % 4 * 8), 0, 8) -
           carrier(0);
}

INLINE void load_group(enum codes kind, const struct coded_strip *strip, i64 group, vec *zeros,
                       vec *scales) {
    UNROLLED(j, VECTORS) {
        scales[j] = group_scales(strip, j, group);
        if (kind == FP8) scales[j] *= 256;
        zeros[j] = splat(1 << (code_bits(kind) - 1));
        if (kind != FP8 && strip->zeros) zeros[j] = group_zeros(strip, j, group);
#if LANES == 8
        if (kind != INT4) continue;
        zeros[j] = (vec)((bits)_mm256_cvtps_epi32(zeros[j]) * 0x01010101), scales[j] *= 0x1p-24f;
#endif
    }
}

// Widens the terms from `first` up to `end`, and prefetches the same of the next strip. `out` gets
// the sums of that many `rows` [rows][STRIP], or with none the weights
// [panels][CHUNK_TERMS][PANEL].
INLINE void widen_terms(enum codes kind, int rows, const struct coded_strip *strip, i64 first,
                        i64 end, const float *x, i64 stride, float *out) {
    const i64 bytes = strip->panel_bytes, step = line_terms(kind);
    const char *line = strip->codes + first / step * CACHE_LINE;
    vec sums[FEW_ROWS][VECTORS] = {0}, zeros[VECTORS], scales[VECTORS];
    for (i64 term = first, group = first / strip->group_terms; term < end; group++) {
        load_group(kind, strip, group, zeros, scales);
        const i64 stop = MIN(end, (group + 1) * strip->group_terms);
        for (; term < stop; term += step, line += CACHE_LINE) {
            UNROLLED(p, STRIP_PANELS) __builtin_prefetch(line + (STRIP_PANELS + p) * bytes, 0, 2);
            UNROLLED(k, step) {
                UNROLLED(j, VECTORS) {
                    const int p = j / PARTS, part = j % PARTS;
                    vec weight = widen_code(kind, line + p * bytes, part, k, zeros[j], scales[j]);
                    UNROLLED(i, rows)
                        sums[i][j] =
                            multiply_add(F32, splat(x[i * stride + term + k]), weight, sums[i][j]);
                    const i64 place = (p * CHUNK_TERMS + term - first + k) * PANEL + part * LANES;
                    if (!rows) store(out + place, weight);
                }
            }
        }
    }
    UNROLLED(i, rows)
        UNROLLED(j, VECTORS) store(out + i * STRIP + j * LANES, sums[i][j]);
}

#define SPECIALISE_FEW_ROWS(kind, rows, ...)                                                       \
    switch (rows) {                                                                                \
    case 0: widen_terms(kind, 0, __VA_ARGS__); break;                                              \
    case 1: widen_terms(kind, 1, __VA_ARGS__); break;                                              \
    case 2: widen_terms(kind, 2, __VA_ARGS__); break;                                              \
    default:                                                                                       \
        if (FEW_ROWS > 2 && rows == 3) widen_terms(kind, MIN(3, FEW_ROWS), __VA_ARGS__);           \
        if (FEW_ROWS > 2 && rows == 4) widen_terms(kind, FEW_ROWS, __VA_ARGS__);                   \
    }

static __attribute__((noinline)) void widen_strip(enum codes kind, int rows,
                                                  struct coded_strip strip, i64 first, i64 end,
                                                  const float *x, i64 stride, float *out) {
    switch (kind) {
    case INT4: SPECIALISE_FEW_ROWS(INT4, rows, &strip, first, end, x, stride, out) break;
    case INT8: SPECIALISE_FEW_ROWS(INT8, rows, &strip, first, end, x, stride, out) break;
    default: SPECIALISE_FEW_ROWS(FP8, rows, &strip, first, end, x, stride, out)
    }
}

// Goes on with the sums in `out` [rows][STRIP]. `tile` has the first panel of a widened chunk.
INLINE void add_chunk(enum dtype dtype, int rows, struct tile tile, i64 terms, float *out) {
    const char *chunk = tile.panels[0];
    for (int first = 0; first < STRIP_PANELS; first += TILE_PANELS(rows)) {
        tile_sums sums;
        UNROLLED(p, TILE_PANELS(rows))
            tile.next[p] = tile.panels[p] = chunk + (first + p) * CHUNK_TERMS * PANEL * sizeof *out;
        UNROLLED(i, rows)
            UNROLLED(j, TILE_PANELS(rows) * PARTS)
                sums[i][j] = load(out + i * STRIP + first * PANEL + j * LANES);
        accumulate(dtype, rows, true, tile, 0, terms, sums);
        store_sums(rows, sums, out + first * PANEL, STRIP);
    }
}

static __attribute__((noinline)) void multiply_chunk(int rows, const float *x, i64 stride,
                                                     const float *chunk, i64 terms, float *sums) {
    const struct tile tile = {x, stride, .panels = {(const char *)chunk}};
    SPECIALISE_ROWS(add_chunk, F32, rows, tile, terms, sums)
}

static struct coded_strip find_strip(const struct linear *call, i64 expert, i64 index) {
    const struct scaling *scaling = &call->scaling;
    const i64 depth = call->weight.depth, groups = CEIL_DIV(depth, scaling->group_terms);
    const i64 bytes = ROUND_UP(depth, WORD_TERMS) / line_terms(scaling->kind) * CACHE_LINE;
    const i64 panel = expert * ROUND_UP(panel_count(&call->weight), 4) + index * STRIP_PANELS;
    return (struct coded_strip){
        .codes = call->weight.data + panel * bytes,
        .scales = scaling->scales + panel * groups * PANEL,
        .zeros = scaling->zeros ? scaling->zeros + panel * CEIL_DIV(groups, 4) * PANEL : NULL,
        .panel_bytes = bytes,
        .groups = groups,
        .group_terms = scaling->group_terms,
    };
}

// A row of the block with its terms in the order of the codes: where it is, or else in `spare`.
static const float *ordered_terms(const struct linear *call, struct block block, i64 row,
                                  float *spare) {
    const float *x = input_at(call, block.first + row);
    if (!call->scaling.order) return x;
    const int32_t *order = call->scaling.order + block.group * call->weight.depth;
    for (i64 k = 0; k < call->weight.depth; k++) spare[k] = x[order[k]];
    return spare;
}

// With zeros for the padding of the codes.
static void copy_terms(const struct linear_job *job, struct block block, float *copy) {
    const i64 depth = job->call->weight.depth;
    for (i64 i = 0; i < block.rows; i++, copy += job->stride) {
        const float *x = ordered_terms(job->call, block, i, copy);
        if (x != copy) memcpy(copy, x, depth * sizeof *x);
        memset(copy + depth, 0, WORD_TERMS * sizeof *x);
    }
}

static void quantized_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct linear *call = job->call;
    const enum codes kind = call->scaling.kind;
    const i64 depth = ROUND_UP(call->weight.depth, WORD_TERMS), stride = job->stride;
    const i64 most_rows = tallest_block(job);
    const i64 floats = CHUNK_TERMS * STRIP + most_rows * (STRIP + stride);
    float *chunk = job_scratch(job, floats * sizeof(float));
    if (!chunk) return;
    float *sums = chunk + CHUNK_TERMS * STRIP, *copy = sums + most_rows * STRIP;
    i64 copied = -1;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (copied != index) copy_terms(job, block = find_block(job, copied = index), copy);
        const struct coded_strip coded = find_strip(call, block.group, strip);
        if (block.rows <= FEW_ROWS) {
            widen_strip(kind, block.rows, coded, 0, depth, copy, stride, sums);
        } else {
            memset(sums, 0, block.rows * STRIP * sizeof *sums);
            for (i64 first = 0; first < depth; first += CHUNK_TERMS) {
                const i64 terms = MIN(CHUNK_TERMS, depth - first);
                widen_strip(kind, 0, coded, first, first + terms, NULL, 0, chunk);
                for (i64 row = 0, height; row < block.rows; row += height) {
                    height = tile_height(block.rows - row);
                    multiply_chunk(height, copy + row * stride + first, stride, chunk, terms,
                                   sums + row * STRIP);
                }
            }
        }
        finish_strip(call, block.first, block.rows, strip, sums);
    }
}
