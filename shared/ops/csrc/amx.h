// Linear layers with bfloat16 weights on AMX's tile registers, to which a panel of pairs is already
// an operand. A sum takes its terms 32 at a time, in order, whatever the number of rows.
#pragma once

enum {
    AMX_ROWS = 16, // of a register, each a cache line: rows of input, or pairs of a panel's terms
    AMX_BYTES = AMX_ROWS * CACHE_LINE,
    STREAMS = 8,
};

// Registers 0 to 3 hold the sums of a strip's panels, 4 the input, and 5 to 7 weights in turn.
//
// The instructions are spelled in bytes: binutils knows them only from 2.36 on, and with an older
// one the whole library would fail to build. An address is in rax, and a stride in rdx.
#ifndef EMULATED
#define VEX(...) ".byte 0xC4, 0xE2, " #__VA_ARGS__
#define ROWS_AT(address, stride) "a"(address), "d"((i64)(stride))
#define AMX_CONFIGURE(shapes) __asm__ volatile(VEX(0x78, 0x49, 0) ::"a"(&shapes) : "memory")
#define AMX_RELEASE() __asm__ volatile(VEX(0x78, 0x49, 0xC0) :)
#define AMX_ZERO(sums) __asm__ volatile(VEX(0x7B, 0x49, 0xC0 + 8 * sums) :)
#define AMX_LOAD(to, from, stride)                                                                 \
    __asm__ volatile(VEX(0x7B, 0x4B, 4 + 8 * to, 0x10) ::ROWS_AT(from, stride) : "memory")
#define AMX_STORE(sums, to, stride)                                                                \
    __asm__ volatile(VEX(0x7A, 0x4B, 4 + 8 * sums, 0x10) ::ROWS_AT(to, stride) : "memory")
#define AMX_MULTIPLY(sums, x, weights)                                                             \
    __asm__ volatile(VEX(0x7A - 8 * weights, 0x5C, 0xC0 + 8 * sums + x) :)
#endif

// For that many rows of input. The weights have a row for each word in one of them.
static void configure_amx(int rows, int input_row_bytes) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    for (int i = 0; i < 8; i++) {
        shapes.row_bytes[i] = i == 4 ? input_row_bytes : CACHE_LINE;
        shapes.rows[i] = i <= 4 ? rows : input_row_bytes / 4;
    }
    AMX_CONFIGURE(shapes);
}

// While a block's tiles cross one strip, the next is prefetched in equal parts, side by side. A core
// draws more from memory in several streams than in one.
struct lookahead {
    const char *next;
    i64 part_bytes;
    i64 period, wait; // in products of tiles
};

INLINE void look_ahead(struct lookahead *ahead) {
    if (ahead->wait--) return;
    for (int line = 0; line < AMX_ROWS / STREAMS; line++, ahead->next += CACHE_LINE)
        UNROLLED(part, STREAMS) __builtin_prefetch(ahead->next + part * ahead->part_bytes, 0, 2);
    ahead->wait = ahead->period - 1;
}

INLINE void add_amx_terms(const float *x, i64 stride, const char *panels, i64 bytes,
                          struct lookahead *ahead) {
    AMX_LOAD(4, x, stride * sizeof *x);
#define ADD_PANEL(p, weights)                                                                      \
    look_ahead(ahead);                                                                             \
    AMX_LOAD(weights, panels + p * bytes, CACHE_LINE);                                             \
    AMX_MULTIPLY(p, 4, weights)
    ADD_PANEL(0, 5);
    ADD_PANEL(1, 6);
    ADD_PANEL(2, 7);
    ADD_PANEL(3, 5);
#undef ADD_PANEL
}

// `out` is [rows][STRIP].
INLINE void amx_sums(const struct linear_job *job, const float *x, const char *panels,
                     struct lookahead *ahead, float *out) {
    const i64 terms = job->terms, stride = job->stride, bytes = terms * CACHE_LINE;
    AMX_ZERO(0);
    AMX_ZERO(1);
    AMX_ZERO(2);
    AMX_ZERO(3);
    i64 term = 0;
    for (; term + AMX_ROWS <= terms; term += AMX_ROWS)
        add_amx_terms(x + term, stride, panels + term * CACHE_LINE, bytes, ahead);
    if (term < terms) { // the input has zeros past its end, but a panel has the next one
        _Alignas(64) char tails[STRIP_PANELS][AMX_BYTES] = {0};
        for (int p = 0; p < STRIP_PANELS; p++)
            memcpy(tails[p], panels + p * bytes + term * CACHE_LINE, bytes - term * CACHE_LINE);
        add_amx_terms(x + term, stride, tails[0], AMX_BYTES, ahead);
    }
    AMX_STORE(0, out, STRIP * sizeof *out);
    AMX_STORE(1, out + PANEL, STRIP * sizeof *out);
    AMX_STORE(2, out + 2 * PANEL, STRIP * sizeof *out);
    AMX_STORE(3, out + 3 * PANEL, STRIP * sizeof *out);
}

static void amx_tasks(const void *argument, struct tasks *tasks) {
    const struct linear_job *job = argument;
    const struct weight *weight = &job->call->weight;
    const i64 strip_bytes = STRIP_PANELS * panel_bytes(weight);
    const i64 expert_bytes = job->strips * strip_bytes;
    // A block's last tile may take in rows past its end, whose sums are dropped.
    const i64 most_rows = tallest_block(job) + AMX_ROWS;
    float *copy = job_scratch(job, most_rows * job->stride * sizeof(float));
    if (!copy) return;
    i64 copied = -1, tiles = 0, height = 0;
    struct block block = {0};
    FOR_TASKS(task, tasks) {
        const i64 index = task / job->strips, strip = task % job->strips;
        if (copied != index) {
            copy_block(job, block = find_block(job, copied = index), copy);
            tiles = CEIL_DIV(block.rows, AMX_ROWS), height = CEIL_DIV(block.rows, tiles);
            configure_amx(height, CACHE_LINE);
        }
        const char *panels = weight->data + block.group * expert_bytes + strip * strip_bytes;
        struct lookahead ahead = {panels + strip_bytes, strip_bytes / STREAMS, tiles};
        if (strip + 1 == job->strips && block.first + block.rows < job->call->count)
            ahead.next = weight->data + find_block(job, index + 1).group * expert_bytes;
        for (i64 row = 0; row < block.rows; row += height) {
            _Alignas(64) float sums[AMX_ROWS * STRIP];
            amx_sums(job, copy + row * job->stride, panels, &ahead, sums);
            finish_strip(job->call, block.first + row, MIN(height, block.rows - row), strip, sums);
        }
    }
    AMX_RELEASE(); // or every switch of threads would save the registers
}

#include "amx_integer.h"

enum status run_amx(const struct call *call, int threads) {
    if (call->op != LINEAR) return run_avx512bf16(call, threads);
    const struct linear *product = &call->linear;
    if (suits_integer_amx(product)) return linear_in_shares(amx_integer_tasks, product, 1, threads);
    if (product->scaling.kind || product->weight.dtype != BF16) return run_avx512bf16(call, threads);
    return linear_in_shares(amx_tasks, product, 1, threads);
}
