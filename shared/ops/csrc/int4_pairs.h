// Linear layers with 4-bit codes in a bfloat16 model, on backends that multiply pairs. The input is
// rounded to bfloat16, as it is for bfloat16 weights. The weights are not: a code less 8 is exact
// in bfloat16, so each group is summed without its scale, and then scaled in float32.
#pragma once

enum { WORD_PAIRS = WORD_TERMS / 2 };

// A shift brings codes `k` and `k + 4` of a word to the bottom of its halves. The permutation reads
// five bits there, so the table holds each value twice.
INLINE vec code_values(void) {
    const vec values = __builtin_convertvector(LANE_NUMBERS - 8, vec);
    return round_to_pairs(values, values);
}

// A row's terms in those pairs, and then the sum of each group, by which zero points count.
static void pair_terms(const struct linear *call, const float *x, i64 stride, float *pairs) {
    const i64 depth = call->weight.depth, group_pairs = call->scaling.group_terms / 2;
    const bits first = (bits)(LANE_NUMBERS + (LANE_NUMBERS & -WORD_PAIRS));
    const bits places = first | (first + WORD_PAIRS) << 16;
    float *sums = pairs + stride, lanes[LANES];
    for (i64 k = 0; 2 * k < depth; k += LANES)
        store(pairs + k, permute_halves(load_terms(BF16_PAIRS, x, k, depth), places));
    if (!call->scaling.zeros) return;
    const vec ones = round_to_pairs(splat(1), splat(1));
    float sum = 0;
    for (i64 pair = 0, end = group_pairs; 2 * pair < depth; pair += WORD_PAIRS) {
        if (pair % LANES == 0) store(lanes, fused_pairs(load(pairs + pair), ones, splat(0)));
        const float *word = lanes + pair % LANES;
        *sums = sum += (word[0] + word[1]) + (word[2] + word[3]);
        if (pair + WORD_PAIRS == end) sums++, sum = 0, end += group_pairs;
    }
}

// `x` has rows `stride` apart, with their groups' sums from `sums_at` on. `out` is [rows][STRIP].
struct paired_rows {
    const float *x;
    i64 stride, sums_at;
};

INLINE void int4_sums(bool symmetric, int rows, struct coded_strip strip, struct paired_rows inputs,
                      struct prefetch ahead, float *out) {
    const int vectors = dot_vectors(rows);
    const i64 bytes = strip.panel_bytes, words = bytes / CACHE_LINE, stride = inputs.stride;
    const i64 group_words = strip.group_terms / WORD_TERMS, turn = MAX(words - ahead.lines, 0);
    const vec values = code_values();
    for (int first = 0; first < VECTORS; first += vectors) {
        const char *line = strip.codes + first * bytes, *next = line + ahead.lines * CACHE_LINE;
        const float *x = inputs.x, *group_sums = x + inputs.sums_at;
        vec totals[DOT_ROWS][VECTORS], sums[DOT_ROWS][VECTORS];
        UNROLLED(i, rows)
            UNROLLED(j, vectors) totals[i][j] = splat(0);
        for (i64 group = 0, word = 0; group < strip.groups; group++) {
            UNROLLED(j, vectors) {
                const vec shift = symmetric ? splat(0) : 8 - group_zeros(&strip, first + j, group);
                UNROLLED(i, rows)
                    sums[i][j] = symmetric ? shift : shift * group_sums[i * stride + group];
            }
            for (const i64 end = MIN(words, word + group_words); word < end; word++) {
                if (word == turn) next += (STRIP_PANELS - 1) * bytes;
                UNROLLED(j, vectors) __builtin_prefetch(next + j * bytes, 0, 2);
                UNROLLED(k, WORD_PAIRS) {
                    vec weights[VECTORS];
                    UNROLLED(j, vectors)
                        weights[j] = permute_halves(values, (bits)load(line + j * bytes) >> 4 * k);
                    UNROLLED(i, rows) {
                        const vec pair = splat(x[i * stride + k]);
                        UNROLLED(j, vectors) sums[i][j] = fused_pairs(pair, weights[j], sums[i][j]);
                    }
                }
                x += WORD_PAIRS, line += CACHE_LINE, next += ahead.pace;
            }
            UNROLLED(j, vectors) {
                const vec scales = group_scales(&strip, first + j, group);
                UNROLLED(i, rows) totals[i][j] = fused(sums[i][j], scales, totals[i][j]);
            }
        }
        UNROLLED(i, rows)
            UNROLLED(j, vectors) store(out + i * STRIP + (first + j) * LANES, totals[i][j]);
    }
}

static __attribute__((noinline)) void multiply_int4(int rows, const struct coded_strip *strip,
                                                    const struct paired_rows *inputs,
                                                    struct prefetch ahead, float *out) {
    if (strip->zeros) {
        SPECIALISE_ROWS(int4_sums, false, rows, *strip, *inputs, ahead, out)
    } else {
        SPECIALISE_ROWS(int4_sums, true, rows, *strip, *inputs, ahead, out)
    }
}

static void int4_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct linear *call = job->call;
    const i64 depth = call->weight.depth, groups = CEIL_DIV(depth, call->scaling.group_terms);
    const i64 stride = job->stride + ROUND_UP(groups, 2 * LANES);
    const i64 most_rows = tallest_block(job);
    float *pairs = job_scratch(job, (most_rows * stride + depth) * sizeof(float));
    if (!pairs) return;
    i64 paired = -1;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (paired != index) {
            block = find_block(job, paired = index);
            for (i64 i = 0; i < block.rows; i++)
                pair_terms(call, ordered_terms(call, block, i, pairs + most_rows * stride),
                           job->stride, pairs + i * stride);
        }
        const struct coded_strip coded = find_strip(call, block.group, strip);
        for (i64 row = 0, tile = 0, height; row < block.rows; row += height, tile++) {
            _Alignas(64) float sums[DOT_ROWS * STRIP];
            const struct paired_rows inputs = {pairs + row * stride, stride, job->stride};
            height = tile_height(block.rows - row);
            multiply_int4(height, &coded, &inputs, prefetch_of(block, tile, coded.panel_bytes),
                          sums);
            finish_strip(call, block.first + row, height, strip, sums);
        }
    }
}

enum status run_avx512bf16(const struct call *call, int threads) {
    const struct linear *product = &call->linear;
    if (call->op == LINEAR && product->scaling.kind == INT4 && product->weight.dtype == BF16)
        return linear(int4_tasks, product, threads);
    return RUN(call, threads);
}
