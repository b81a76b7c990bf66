// Linear layers in integers, as `integer_sums` in reference.py defines them. Each row of input is
// quantised in the weight's groups. A group's sum is exact, and joins the total times both scales.
#pragma once

#include "dots.h"

enum {
    GROUP_TERMS = 32,
    GROUP_VECTORS = GROUP_TERMS / LANES,
    GROUP_BYTES = GROUP_TERMS * PANEL, // of a panel
    DOT_ROWS = 6,                      // of a tile, as SPECIALISE_ROWS has them
    NEAR_LINES = 32,
};

// A group of one row's inputs. A tile has its rows side by side: [groups][rows].
struct input_group {
    float scale;
    int32_t start; // of each sum: it cancels the codes' bias
    char terms[];  // in words, in the order in which `add_dots` takes them
};

INLINE i64 input_bytes(enum dots dots) {
    return sizeof(struct input_group) + GROUP_TERMS * dot_steps(dots);
}

static const ints LANE_NUMBERS = {0,  1,  2,  3,
#if LANES > 4
                                  4,  5,  6,  7,
#endif
#if LANES > 8
                                  8,  9,  10, 11, 12,
                                  13, 14, 15
#endif
};

// The `lanes` of `a` followed by `b`.
INLINE ints shuffled(ints a, ints b, ints lanes) {
#ifdef __clang__
    ints chosen;
    UNROLLED(i, LANES) chosen[i] = lanes[i] < LANES ? a[lanes[i]] : b[lanes[i] - LANES];
    return chosen;
#else
    return __builtin_shuffle(a, b, lanes);
#endif
}

// The sum, or the largest, of the bits of floats that are not negative.
INLINE ints combined(bool largest, ints a, ints b) {
    if (!largest) return a + b;
#if LANES > 4 && !defined(EMULATED)
    __asm__("vpmaxsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return (a & (a > b)) | (b & (a <= b));
#endif
}

// Lane `i` of the result combines all lanes of `vectors[i]`, which are used up.
INLINE ints across_lanes(bool largest, ints *vectors) {
    UNROLLED(level, __builtin_ctz(LANES)) {
        UNROLLED(i, LANES / 2 >> level) {
            const ints a = vectors[2 * i], b = vectors[2 * i + 1], even = LANE_NUMBERS * 2;
            vectors[i] = combined(largest, shuffled(a, b, even), shuffled(a, b, even + 1));
        }
    }
    return vectors[0];
}

INLINE void store_terms(enum dots dots, char *terms, int index, ints values) {
    typedef int8_t narrow __attribute__((vector_size(LANES)));
    if (dot_steps(dots) == 1) {
#if LANES == 16 && !defined(EMULATED)
        const narrow bytes = (narrow)_mm512_cvtepi32_epi8((__m512i)values);
#else
        const narrow bytes =
            __builtin_convertvector(__builtin_convertvector(values, halves), narrow);
#endif
        memcpy(terms + index * sizeof bytes, &bytes, sizeof bytes);
    } else {
        const ints order = (LANE_NUMBERS & -4) | (LANE_NUMBERS & 1) << 1 | (LANE_NUMBERS & 2) >> 1;
        const halves pairs = __builtin_convertvector(shuffled(values, values, order), halves);
        memcpy(terms + index * sizeof pairs, &pairs, sizeof pairs);
    }
}

// Up to LANES whole groups, which share the divisions. They go `stride` bytes apart.
INLINE void quantize_groups(enum dots dots, const float *x, int count, char *out, i64 stride) {
    const float shifter = 0x1.8p23f; // adding it leaves the rounded number in the low bits
    ints each[LANES];
    for (int g = 0; g < LANES; g++) {
        each[g] = (ints)splat(0x1p-100f);
        if (g >= count) continue;
        UNROLLED(v, GROUP_VECTORS) {
            const ints sizes = (ints)load(x + g * GROUP_TERMS + v * LANES) & 0x7FFFFFFF;
            each[g] = combined(true, each[g], sizes);
        }
    }
    const vec tops = (vec)across_lanes(true, each), gains = 127 / tops;
    const vec scales = tops / 127 + (tops - tops); // NaN, if any term is not finite
    for (int g = 0; g < count; g++) {
        struct input_group *group = (void *)(out + g * stride);
        bits sum = {0};
        UNROLLED(v, GROUP_VECTORS) {
            const vec shifted = load(x + g * GROUP_TERMS + v * LANES) * gains[g] + shifter;
            const bits values = (bits)shifted << 24;
            store_terms(dots, group->terms, v, (ints)values >> 24);
            sum += (bits)((ints)values >> 24);
        }
        each[g] = (ints)sum;
        group->scale = scales[g];
    }
    const ints starts = across_lanes(false, each) * -CODE_BIAS;
    for (int g = 0; g < count; g++) ((struct input_group *)(out + g * stride))->start = starts[g];
}

static __attribute__((noinline)) void quantize_whole(enum dots dots, const float *x, i64 groups,
                                                     char *out, i64 stride) {
    for (; groups > 0; groups -= LANES, x += LANES * GROUP_TERMS, out += LANES * stride) {
        if (dot_steps(dots) == 1)
            quantize_groups(NATIVE_DOTS, x, MIN(groups, LANES), out, stride);
        else
            quantize_groups(WIDENED_DOTS, x, MIN(groups, LANES), out, stride);
    }
}

static void quantize_tile(enum dots dots, const struct linear *call, i64 first_place, int rows,
                          char *out) {
    const i64 whole = call->weight.depth / GROUP_TERMS, left = call->weight.depth % GROUP_TERMS;
    const i64 stride = rows * input_bytes(dots);
    for (int i = 0; i < rows; i++, out += input_bytes(dots)) {
        const float *x = input_at(call, first_place + i);
        quantize_whole(dots, x, whole, out, stride);
        if (!left) continue;
        float last[GROUP_TERMS] = {0};
        memcpy(last, x + whole * GROUP_TERMS, left * sizeof *x);
        quantize_whole(dots, last, 1, out + whole * stride, stride);
    }
}

// A strip of one expert's weight.
struct integer_strip {
    const char *codes;      // [panels][groups][GROUP_TERMS / 4][PANEL] words
    const uint32_t *scales; // [panels][groups / 2, rounded up][PANEL] pairs of bfloat16
    i64 groups;
};

static struct integer_strip find_integer_strip(const struct linear *call, i64 expert, i64 index) {
    const i64 groups = CEIL_DIV(call->weight.depth, GROUP_TERMS);
    const i64 panel = expert * ROUND_UP(panel_count(&call->weight), 4) + index * STRIP_PANELS;
    const uint32_t *scales = (const uint32_t *)call->scaling.scales;
    return (struct integer_strip){call->weight.data + panel * groups * GROUP_BYTES,
                                  scales + panel * CEIL_DIV(groups, 2) * PANEL, groups};
}

// Of the strip's vector `j`.
INLINE const uint32_t *scales_at(struct integer_strip strip, int j, i64 group) {
    return strip.scales + (j / PARTS * CEIL_DIV(strip.groups, 2) + group / 2) * PANEL +
           j % PARTS * LANES;
}

INLINE vec weight_scales(struct integer_strip strip, int j, i64 group) {
    return (vec)((bits)load(scales_at(strip, j, group)) << (group % 2 ? 0 : 16) & 0xFFFF0000);
}

INLINE vec scaled(ints sums, float input_scale, vec scales) {
    return __builtin_convertvector(sums, vec) * input_scale * scales;
}

INLINE const struct input_group *input_of(enum dots dots, const char *inputs, int row) {
    return (const void *)(inputs + row * input_bytes(dots));
}

// Vectors across a tile. Each takes two registers a row: a group's sum, and the total.
INLINE int dot_vectors(int rows) { return rows <= (LANES == 16 ? 3 : 1) ? 4 : 2; }

// For each line that a tile reads of a panel, it prefetches one. It starts that many `lines` ahead,
// moves on by `pace` bytes, and goes from the panel's end into the next strip.
struct prefetch {
    i64 lines, pace;
};

// One or two rows prefetch just ahead. More take turns, tile by tile, at the next strip.
INLINE struct prefetch prefetch_of(struct block block, i64 tile, i64 panel_bytes) {
    const i64 lines = panel_bytes / CACHE_LINE, tiles = CEIL_DIV(block.rows, DOT_ROWS);
    if (block.rows <= 2) return (struct prefetch){MIN(NEAR_LINES, lines), CACHE_LINE};
    return (struct prefetch){lines + lines * tile / tiles, CEIL_DIV(CACHE_LINE, tiles)};
}

// AMD's cores draw most from memory in one long stream, which their own prefetcher follows.
INLINE bool prefers_one_stream(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// `out` is [rows][STRIP]. In `one_stream` it takes a panel at a time, and prefetches little.
INLINE void integer_sums(enum dots dots, int rows, bool one_stream, struct integer_strip strip,
                         const char *inputs, struct prefetch ahead, float *out) {
    const int vectors = one_stream ? PARTS : dot_vectors(rows), steps = dot_steps(dots);
    const i64 bytes = strip.groups * GROUP_BYTES;
    for (int first = 0; first < VECTORS; first += vectors) {
        const char *x = inputs;
        const char *codes = strip.codes + first / PARTS * bytes + first % PARTS * sizeof(vec);
        const char *next = codes + ahead.lines * CACHE_LINE;
        const i64 turn = MAX(strip.groups - ahead.lines * CACHE_LINE / GROUP_BYTES, 0);
        vec totals[DOT_ROWS][VECTORS];
        UNROLLED(i, rows)
            UNROLLED(j, vectors) totals[i][j] = splat(0);
        for (i64 group = 0; group < strip.groups; group++) {
            if (one_stream) __builtin_prefetch(codes + NEAR_LINES * CACHE_LINE, 0, 2);
            if (group == turn) next += (STRIP_PANELS - 1) * bytes;
            ints sums[DOT_ROWS][VECTORS], weights[VECTORS];
            UNROLLED(i, rows)
                UNROLLED(j, vectors) sums[i][j] = splat_word(&input_of(dots, x, i)->start);
            UNROLLED(word, GROUP_TERMS / 4) {
                UNROLLED(p, one_stream ? 0 : CEIL_DIV(vectors, PARTS))
                    __builtin_prefetch(next + p * bytes, 0, 2);
                next += ahead.pace;
                UNROLLED(step, steps) {
                    UNROLLED(j, vectors) {
                        const char *line = codes + j / PARTS * bytes + word * CACHE_LINE;
                        weights[j] =
                            operand(dots, (ints)load(line + j % PARTS * sizeof(vec)), step);
                    }
                    UNROLLED(i, rows) {
                        const char *terms = input_of(dots, x, i)->terms;
                        const ints four = splat_word(terms + (word * steps + step) * 4);
                        UNROLLED(j, vectors)
                            sums[i][j] = add_dots(dots, sums[i][j], weights[j], four);
                    }
                }
            }
            UNROLLED(j, vectors) {
                const vec scales = weight_scales(strip, first + j, group);
                const uint32_t *later =
                    one_stream ? scales_at(strip, first, group) + NEAR_LINES / 2 * PANEL
                               : scales_at(strip, first + j + VECTORS, group);
                if (j % PARTS == 0) __builtin_prefetch(later, 0, 2);
                UNROLLED(i, rows)
                    totals[i][j] += scaled(sums[i][j], input_of(dots, x, i)->scale, scales);
            }
            x += rows * input_bytes(dots), codes += GROUP_BYTES;
        }
        UNROLLED(i, rows)
            UNROLLED(j, vectors) store(out + i * STRIP + (first + j) * LANES, totals[i][j]);
    }
}

INLINE void integer_tile(enum dots dots, int rows, struct integer_strip strip, const char *inputs,
                         struct prefetch ahead, float *out) {
    if (rows == 1 && prefers_one_stream())
        integer_sums(dots, 1, true, strip, inputs, ahead, out);
    else
        integer_sums(dots, rows, false, strip, inputs, ahead, out);
}

static __attribute__((noinline)) void multiply_integers(enum dots dots, int rows,
                                                        const struct integer_strip *strip,
                                                        const char *inputs, struct prefetch ahead,
                                                        float *out) {
    if (DOT_EXTENSION && dots == NATIVE_DOTS) {
        SPECIALISE_ROWS(integer_tile, NATIVE_DOTS, rows, *strip, inputs, ahead, out)
    } else {
        SPECIALISE_ROWS(integer_tile, WIDENED_DOTS, rows, *strip, inputs, ahead, out)
    }
}

static void integer_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct linear *call = job->call;
    const enum dots dots = extensions & DOT_EXTENSION ? NATIVE_DOTS : WIDENED_DOTS;
    const i64 groups = CEIL_DIV(call->weight.depth, GROUP_TERMS);
    const i64 row_bytes = groups * input_bytes(dots);
    char *inputs = job_scratch(job, tallest_block(job) * row_bytes);
    if (!inputs) return;
    i64 quantized = -1;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (quantized != index) {
            block = find_block(job, quantized = index);
            for (i64 row = 0, height; row < block.rows; row += height) {
                height = tile_height(block.rows - row);
                quantize_tile(dots, call, block.first + row, height, inputs + row * row_bytes);
            }
        }
        const struct integer_strip coded = find_integer_strip(call, block.group, strip);
        for (i64 row = 0, tile = 0, height; row < block.rows; row += height, tile++) {
            _Alignas(64) float sums[DOT_ROWS * STRIP];
            const struct prefetch ahead = prefetch_of(block, tile, groups * GROUP_BYTES);
            height = tile_height(block.rows - row);
            if (block.rows > DOT_ROWS) prefetch_results(call, block.first + row, height, strip);
            multiply_integers(dots, height, &coded, inputs + row * row_bytes, ahead, sums);
            finish_strip(call, block.first + row, height, strip, sums);
        }
    }
}
