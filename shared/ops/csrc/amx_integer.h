// Products in integers on AMX's tile registers, with the bits of integer.h. The tiles sum one group
// while the vector units scale the one before, which is most of the work.
#pragma once

enum { MIN_AMX_ROWS = 12 }; // fewer do not pay for the trip of each sum through memory

// Registers 0 to 3 hold the sums of a strip's panels, 4 the input, and 5 to 7 weights in turn.
#ifndef EMULATED
#define AMX_DOTS(sums, x, weights) /* tdpbsud */                                                   \
    __asm__ volatile(VEX(0x7A - 8 * weights, 0x5E, 0xC0 + 8 * sums + x) :)
#endif

typedef int32_t group_sums[AMX_ROWS][STRIP];

INLINE void start_group(struct integer_strip strip, i64 group, const char *x) {
    const i64 bytes = strip.groups * GROUP_BYTES;
    const char *codes = strip.codes + group * GROUP_BYTES;
    AMX_LOAD(4, input_of(NATIVE_DOTS, x, 0)->terms, input_bytes(NATIVE_DOTS));
#define START_PANEL(p, weights)                                                                    \
    AMX_ZERO(p);                                                                                   \
    AMX_LOAD(weights, codes + p * bytes, CACHE_LINE);                                              \
    AMX_DOTS(p, 4, weights)
    START_PANEL(0, 5);
    START_PANEL(1, 6);
    START_PANEL(2, 7);
    START_PANEL(3, 5);
#undef START_PANEL
}

INLINE void store_group(group_sums sums) {
    AMX_STORE(0, sums[0], sizeof *sums);
    AMX_STORE(1, sums[0] + PANEL, sizeof *sums);
    AMX_STORE(2, sums[0] + 2 * PANEL, sizeof *sums);
    AMX_STORE(3, sums[0] + 3 * PANEL, sizeof *sums);
}

// Adds the rows from `first` up to `end` to the totals [rows][STRIP].
INLINE void scale_group(struct integer_strip strip, i64 group, const char *x, group_sums sums,
                        int first, int end, float *totals) {
    vec scales[VECTORS];
    UNROLLED(j, VECTORS) scales[j] = weight_scales(strip, j, group);
    for (int i = first; i < end; i++) {
        const struct input_group input = *input_of(NATIVE_DOTS, x, i);
        UNROLLED(j, VECTORS) {
            const ints exact = (ints)load(sums[i] + j * LANES) + input.start;
            float *total = totals + i * STRIP + j * LANES;
            store(total, load(total) + scaled(exact, input.scale, scales[j]));
        }
    }
}

// A short tile takes in what follows its rows, and drops those sums. With each group, the tile
// prefetches that many `lines`, from `next` on.
static void amx_integer_sums(int rows, struct integer_strip strip, const char *x, const char *next,
                             i64 lines, float *totals) {
    _Alignas(64) group_sums sums[2];
    memset(totals, 0, rows * STRIP * sizeof *totals);
    start_group(strip, 0, x);
    store_group(sums[0]);
    for (i64 group = 0; group < strip.groups; group++) {
        const char *following = x + rows * input_bytes(NATIVE_DOTS);
        const bool more = group + 1 < strip.groups;
        if (more) start_group(strip, group + 1, following);
        scale_group(strip, group, x, sums[group % 2], 0, rows / 2, totals);
        if (more) store_group(sums[(group + 1) % 2]);
        scale_group(strip, group, x, sums[group % 2], rows / 2, rows, totals);
        for (i64 i = 0; i < lines; i++, next += CACHE_LINE) __builtin_prefetch(next, 0, 2);
        x = following;
    }
}

static void amx_integer_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct linear *call = job->call;
    const i64 groups = CEIL_DIV(call->weight.depth, GROUP_TERMS);
    const i64 row_bytes = groups * input_bytes(NATIVE_DOTS);
    const i64 most_rows = tallest_block(job) + AMX_ROWS;
    char *inputs = job_scratch(job, most_rows * row_bytes);
    if (!inputs) return;
    configure_amx(AMX_ROWS, GROUP_TERMS);
    i64 quantized = -1;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (quantized != index) {
            block = find_block(job, quantized = index);
            for (i64 row = 0; row < block.rows; row += AMX_ROWS)
                quantize_tile(NATIVE_DOTS, call, block.first + row, MIN(AMX_ROWS, block.rows - row),
                              inputs + row * row_bytes);
        }
        const struct integer_strip coded = find_integer_strip(call, block.group, strip);
        const char *next = coded.codes + STRIP_PANELS * groups * GROUP_BYTES;
        const i64 tiles = CEIL_DIV(block.rows, AMX_ROWS);
        const i64 lines = CEIL_DIV(STRIP_PANELS * GROUP_BYTES / CACHE_LINE, tiles);
        for (i64 row = 0; row < block.rows; row += AMX_ROWS, next += groups * lines * CACHE_LINE) {
            _Alignas(64) float totals[AMX_ROWS * STRIP];
            const int height = MIN(AMX_ROWS, block.rows - row);
            amx_integer_sums(height, coded, inputs + row * row_bytes, next, lines, totals);
            finish_strip(call, block.first + row, height, strip, totals);
        }
    }
    AMX_RELEASE();
}

INLINE bool suits_integer_amx(const struct linear *call) {
    return call->scaling.kind == W8A8 && extensions & AMX_INT8 &&
           call->count >= MIN_AMX_ROWS * MAX(call->groups.experts, 1);
}
