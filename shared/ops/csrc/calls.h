// What Python hands to the library: an array of calls. interface.py says what each one means.
// Every field is 8 bytes wide, and native.py writes them in the order given here.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

typedef int64_t i64;

enum {
    PANEL = 16, // columns of a weight, or tokens of a KV page, that lie side by side
    MAX_HEAD_DIM = 512,
    MAX_TAPS = 8,
};

enum op {
    PACK, LINEAR, NORM, ROPE, WRITE_KV, ATTENTION, EMBED, ROPE_ANGLES, // the model
    ADJUST, TRUNCATE, DRAW, SCORE,                                     // the sampler
    ROUTE, WEIGHTED_SUM,                                               // experts
    GATE, CAUSAL_CONV, DELTA_RULE,                                     // hybrid models
    SOFT_CAP,
};
enum dtype { F32, BF16, F16, BF16_PAIRS }; // pairs are how AVX-512 BF16 holds bfloat16 weights
enum codes { UNCODED, INT4, INT8, FP8, W8A8 };
enum activation { IDENTITY, SILU, GELU_TANH, GELU, QUICK_GELU, SIGMOID };
enum drawn { DRAWN, ALL_FORBIDDEN, NOT_FINITE };
enum status { DONE, OUT_OF_MEMORY, BAD_INDEX };

struct matrix {
    float *data; // NULL for one that was left out
    i64 stride;
};

// [panels][depth][PANEL], zero-filled to an even depth and to whole groups of four panels.
// A gated weight alternates between a panel of the gate and a panel of the up projection.
struct weight {
    char *data;
    float *bias; // [panels][PANEL], or NULL
    i64 dtype, columns, depth, gated;
};

// A block for each KV head and page, of keys [head_dim][PANEL tokens] and then
// values [head_dim / PANEL, rounded up][PANEL tokens][PANEL].
struct cache {
    char *data;
    i64 dtype, pages, kv_heads, head_dim;
    i64 page_bytes, head_bytes; // from one block to the next
};

struct rows {
    const int32_t *page_table;
    i64 table_stride, table_slots, table_pages;
    const int32_t *slots, *positions, *last_visible;
};

struct pack {
    struct weight weight;
    const char *source, *up_source; // [columns][depth]
};

// Of a quantised weight, whose data is [panels][words][PANEL]. A word has consecutive codes of one
// column, the first lowest: 32 bits of integers, or 16 bits of FP8. Its dtype is the model's for
// INT4, and else F32.
// W8A8 has its scales in pairs of bfloat16: see integer.h.
struct scaling {
    i64 kind, group_terms;
    const float *scales;   // [panels][groups][PANEL]
    const uint32_t *zeros; // [panels][groups / 4, rounded up][PANEL], a byte each; or NULL
    const int32_t *order;  // [depth], or NULL
};

// The pairs of a routing, by expert.
struct groups {
    int32_t *order, *counts;
    i64 experts;
};

// With `groups` it is `grouped_linear`: the rows are pairs, and the experts' weights lie end to end.
struct linear {
    i64 count;
    struct matrix x, out, residual;
    struct weight weight;
    i64 activation;
    struct scaling scaling; // or zeros
    struct groups groups;   // likewise
    i64 sharing;            // pairs to a row of `x`
};

struct route {
    i64 count, chosen;
    struct matrix logits;
    int32_t *experts;
    float *weights;
    struct groups groups;
    i64 renormalize;
    const float *scales; // [experts], or NULL
};

struct weighted_sum {
    i64 count, terms, width;
    struct matrix x, weights, out, residual;
};

struct norm {
    i64 count, heads, width;
    struct matrix x, out, residual;
    const float *weight, *bias;
    double eps;
    i64 center;
};

struct rope {
    i64 count, heads, head_dim, half;
    struct matrix x, cos, sin;
};

struct gate {
    i64 count, width;
    struct matrix x, gates;
    i64 activation;
};

struct soft_cap {
    i64 count, width;
    struct matrix x;
    double cap;
};

struct states {
    i64 size, entries; // of `memory` and of `offsets`
    float *memory;
    const i64 *offsets;
    i64 offsets_stride;
    const int32_t *counts, *reads, *writes;
};

struct causal_conv {
    i64 count, width, taps;
    struct matrix x;
    const float *weight;
    struct states states;
};

struct delta_rule {
    i64 count, heads, key_heads, key_dim, value_dim;
    struct matrix qk, v, gates;
    const float *decay;
    const int32_t *key_head_of;
    double scale;
    struct states states;
};

struct write_kv {
    i64 count;
    struct matrix k, v;
    struct cache cache;
    struct rows rows;
};

struct attention {
    i64 count, heads;
    struct matrix q, out;
    struct cache cache;
    struct rows rows;
    const int32_t *kv_head_of;
    double scale;
    i64 window; // 0 for none
};

struct embed {
    i64 count, width;
    const char *table;
    i64 dtype, vocabulary;
    const int32_t *tokens;
    i64 token_slots, token_positions;
    const int32_t *slots, *positions;
    struct matrix out;
    double scale;
};

struct rope_angles {
    i64 count, half;
    const int32_t *positions;
    i64 axis_stride;
    const int32_t *axes;
    const float *frequencies;
    struct matrix cos, sin;
    double gain;
};

struct logits {
    i64 count, width;
    struct matrix matrix;
};

struct sampler_options {
    uint64_t seed, choice;
    i64 prompt_length, min_tokens, no_repeat_ngram_size, top_k;
    const int32_t *rules;
    double temperature, log_min_p, top_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct sampler_rows {
    const struct sampler_options *options;
    int32_t *tokens;
    i64 positions;
    int32_t *counts;
    const int32_t *slots, *lengths, *drafts;
};

struct adjust {
    struct logits logits;
    struct sampler_rows rows;
    const uint32_t *masks;
    const int32_t *mask_of_row;
};

struct truncate {
    struct logits logits;
    struct sampler_rows rows;
};

struct draw {
    struct logits logits;
    struct sampler_rows rows;
    int32_t *tokens, *outcomes;
};

struct score {
    struct logits logits;
    const int32_t *tokens, *alternatives;
    uint32_t *out;
    i64 out_width;
};

struct call {
    i64 op;
    union {
        struct pack pack;
        struct linear linear;
        struct route route;
        struct weighted_sum weighted_sum;
        struct norm norm;
        struct rope rope;
        struct gate gate;
        struct soft_cap soft_cap;
        struct causal_conv causal_conv;
        struct delta_rule delta_rule;
        struct write_kv write_kv;
        struct attention attention;
        struct embed embed;
        struct rope_angles rope_angles;
        struct adjust adjust;
        struct truncate truncate;
        struct draw draw;
        struct score score;
        i64 fields[23];
    };
};
_Static_assert(sizeof(struct call) == 192, "native.py pads each call to this size");

// The kernels, as compiled for one instruction set.
typedef enum status backend(const struct call *call, int threads);
backend run_amx, run_avx512bf16, run_avx512, run_avx2, run_portable;

#if defined(__x86_64__)
#define HAVE_AVX2 1
#define HAVE_AVX512 1
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define HAVE_AVX512BF16 1
#endif
#endif

INLINE float *row_of(struct matrix m, i64 row) { return m.data + row * m.stride; }
INLINE i64 size_of(enum dtype dtype) { return dtype == F32 || dtype == BF16_PAIRS ? 4 : 2; }
