// The operations that carry a state from token to token. A task takes a part of it through a run.
#pragma once

INLINE float *piece_of(const struct states *states, i64 entry, i64 piece) {
    return states->memory + states->offsets[entry * states->offsets_stride + piece];
}

// Whether an entry is -1, or has its pieces in the memory.
static bool is_entry(const struct states *states, i64 entry, i64 pieces, i64 floats) {
    if (entry < 0 || entry >= states->entries) return entry == -1;
    bool inside = true;
    for (i64 piece = 0; piece < pieces; piece++) {
        i64 offset = states->offsets[entry * states->offsets_stride + piece];
        inside &= offset >= 0 && offset <= states->size - floats;
    }
    return inside;
}

// Lists the first row of each run, and returns their number, or -1 if one names what is not there.
static i64 find_runs(const struct states *states, i64 count, i64 pieces, i64 floats, i64 *firsts) {
    i64 runs = 0;
    for (i64 row = 0; row < count; row++) {
        const i64 length = states->counts[row];
        if (!is_entry(states, states->writes[row], pieces, floats)) return -1;
        if (!length) continue;
        if (length < 0 || row + length > count || states->writes[row + length - 1] < 0) return -1;
        if (!is_entry(states, states->reads[row], pieces, floats)) return -1;
        firsts[runs++] = row;
    }
    return runs;
}

INLINE void load_piece(const struct states *states, i64 entry, i64 piece, i64 start, i64 floats,
                       float *to) {
    if (entry < 0)
        memset(to, 0, floats * sizeof *to);
    else if (piece_of(states, entry, piece) + start != to)
        memcpy(to, piece_of(states, entry, piece) + start, floats * sizeof *to);
}

enum { CONV_COLUMNS = 512, USUAL_TAPS = 4 };

struct conv_job {
    const struct causal_conv *call;
    const i64 *firsts;
};

// `inputs` has the rows before `x`, and gets `x` in its last place. A task's rows lie too far apart
// for the CPU to foresee, so it fetches the one `ahead`.
INLINE void conv_row(i64 taps, i64 n, const float *weight, i64 stride, float *const *inputs,
                     float *x, const float *ahead) {
    for (i64 i = 0; i < n; i += LANES) {
        const vec newest = load_some(x + i, n - i, 0);
        vec sum = splat(0);
        __builtin_prefetch(ahead + i, 1);
        for (i64 tap = 0; tap < taps; tap++)
            sum = fused(load_some(weight + tap * stride + i, n - i, 0),
                        tap < taps - 1 ? load_some(inputs[tap] + i, n - i, 0) : newest, sum);
        store(inputs[taps - 1] + i, newest);
        store_some(x + i, n - i, activated(SILU, sum));
    }
}

static void conv_tasks(const void *argument, struct tasks *tasks) {
    const struct conv_job *job = argument;
    const struct causal_conv call = *job->call;
    const i64 blocks = CEIL_DIV(call.width, CONV_COLUMNS), last = call.taps - 1;
    float ring[MAX_TAPS][CONV_COLUMNS], *inputs[MAX_TAPS]; // the latter from oldest to newest
    FOR_TASKS(task, tasks) {
        const i64 first = job->firsts[task / blocks], column = task % blocks * CONV_COLUMNS;
        const i64 n = MIN(CONV_COLUMNS, call.width - column);
        for (i64 tap = 0; tap <= last; tap++) inputs[tap] = ring[tap];
        for (i64 tap = 0; tap < last; tap++)
            load_piece(&call.states, call.states.reads[first], tap, column, n, inputs[tap]);

        for (i64 row = first; row < first + call.states.counts[first]; row++) {
            float *x = row_of(call.x, row) + column, *oldest = inputs[0];
            const float *weight = call.weight + column, *ahead = x + call.x.stride;
            if (call.taps == USUAL_TAPS && n == CONV_COLUMNS)
                conv_row(USUAL_TAPS, CONV_COLUMNS, weight, call.width, inputs, x, ahead);
            else
                conv_row(call.taps, n, weight, call.width, inputs, x, ahead);
            for (i64 tap = 0; tap < last; tap++) inputs[tap] = inputs[tap + 1];
            inputs[last] = oldest;
            for (i64 tap = 0, entry = call.states.writes[row]; tap < last && entry >= 0; tap++)
                memcpy(piece_of(&call.states, entry, tap) + column, inputs[tap], n * sizeof *x);
        }
    }
}

static enum status causal_conv(const struct causal_conv *call, int threads) {
    i64 *firsts = scratch((call->count + 1) * sizeof *firsts);
    if (!firsts) return OUT_OF_MEMORY;
    const i64 runs = find_runs(&call->states, call->count, call->taps - 1, call->width, firsts);
    if (runs < 0) return BAD_INDEX;
    struct conv_job job = {call, firsts};
    parallel(conv_tasks, &job, runs * CEIL_DIV(call->width, CONV_COLUMNS), threads);
    return DONE;
}

// The columns of a head's state never meet. So it lies as strips [key_dim][STATE_COLUMNS, or those
// that are left], each of which stays in the L1 cache for a whole run.
enum { STATE_VECTORS = 4, STATE_COLUMNS = STATE_VECTORS * LANES };

struct delta_job {
    const struct delta_rule *call;
    const i64 *firsts;
    struct delta_gates {
        float decay, beta;
    } *gates; // [heads][rows]
};

INLINE float exponential(float x) { return power_of_two(smaller(splat(127), splat(x * LOG2_E)))[0]; }

static void delta_gates_row(const void *argument, i64 row) {
    const struct delta_job *job = argument;
    const struct delta_rule *call = job->call;
    const float *b = row_of(call->gates, row), *a = b + call->heads;
    const float *log_rates = call->decay, *biases = log_rates + call->heads;
    for (i64 head = 0; head < call->heads; head++) {
        float x = a[head] + biases[head];
        float softplus = MAX(0, x) + logarithm(1.0 + exponential(-__builtin_fabsf(x)));
        job->gates[head * call->count + row] = (struct delta_gates){
            exponential(-exponential(log_rates[head]) * softplus), 1 / (1 + exponential(-b[head]))};
    }
}

// A token takes one pass over the strip, which writes at its key, reads at its query, and reads at
// the next token's key. A decoding row waits mostly for memory, so it fetches the strip `ahead`.
INLINE void delta_strip(const struct delta_job *job, i64 first, i64 last, i64 head, i64 column,
                        i64 width, float *strip, const float *ahead) {
    const struct delta_rule call = *job->call;
    const i64 depth = call.key_dim, at_v = head * call.value_dim + column;
    const i64 at_q = call.key_head_of[head] * depth, at_k = call.key_heads * depth + at_q;
    const float *k = row_of(call.qk, first) + at_k;
    vec recalled[STATE_VECTORS], delta[STATE_VECTORS], read[STATE_VECTORS];
    UNROLLED(j, STATE_VECTORS) recalled[j] = splat(0);
    for (i64 i = 0; i < depth; i++)
        UNROLLED(j, STATE_VECTORS) {
            vec state = load_some(strip + i * width + j * LANES, width - j * LANES, 0);
            recalled[j] = fused(splat(k[i]), state, recalled[j]);
            if (j * LANES % PANEL == 0) __builtin_prefetch(ahead + i * width + j * LANES, 1, 2);
        }

    for (i64 row = first; row <= last; row++) {
        const struct delta_gates gates = job->gates[head * call.count + row];
        const float *q = row_of(call.qk, row) + at_q;
        const float *next_k = row_of(call.qk, MIN(row + 1, last)) + at_k;
        const float *later = row_of(call.qk, MIN(row + 2, last));
        float *v = row_of(call.v, row) + at_v;
        for (i64 i = 0; i < depth; i += PANEL)
            __builtin_prefetch(later + at_q + i), __builtin_prefetch(later + at_k + i);
        UNROLLED(j, STATE_VECTORS) {
            __builtin_prefetch(v + 2 * call.v.stride + j * LANES);
            vec value = load_some(v + j * LANES, width - j * LANES, 0);
            delta[j] = (value - recalled[j] * gates.decay) * gates.beta;
            recalled[j] = read[j] = splat(0);
        }
        for (i64 i = 0; i < depth; i++) {
            const vec key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
            UNROLLED(j, STATE_VECTORS) {
                float *at = strip + i * width + j * LANES;
                vec state = fused(key, delta[j], load_some(at, width - j * LANES, 0) * gates.decay);
                store_some(at, width - j * LANES, state);
                read[j] = fused(query, state, read[j]);
                recalled[j] = fused(next_key, state, recalled[j]);
            }
        }
        UNROLLED(j, STATE_VECTORS)
            store_some(v + j * LANES, width - j * LANES, read[j] * (float)call.scale);
        k = next_k;
    }
}

// The rows up to each one that has an entry to write work in that entry.
static void delta_tasks(const void *argument, struct tasks *tasks) {
    const struct delta_job *job = argument;
    const struct delta_rule *call = job->call;
    const struct states *states = &call->states;
    const i64 strips = CEIL_DIV(call->value_dim, STATE_COLUMNS), depth = call->key_dim;
    FOR_TASKS(task, tasks) {
        const i64 head = task / strips % call->heads, column = task % strips * STATE_COLUMNS;
        const i64 width = MIN(STATE_COLUMNS, call->value_dim - column);
        i64 first = job->firsts[task / strips / call->heads], before = states->reads[first];
        for (i64 row = first, stop = first + states->counts[first]; row < stop; row++) {
            const i64 entry = states->writes[row];
            if (entry < 0) continue;
            float *strip = piece_of(states, entry, head) + column * depth;
            const float *ahead = piece_of(states, entry, (task + 1) / strips % call->heads) +
                                 (task + 1) % strips * STATE_COLUMNS * depth;
            load_piece(states, before, head, column * depth, width * depth, strip);
            if (width == STATE_COLUMNS)
                delta_strip(job, first, row, head, column, STATE_COLUMNS, strip, ahead);
            else
                delta_strip(job, first, row, head, column, width, strip, ahead);
            first = row + 1, before = entry;
        }
    }
}

static enum status delta_rule(const struct delta_rule *call, int threads) {
    const i64 count = call->count, heads = call->heads;
    for (i64 head = 0; head < heads; head++)
        if (call->key_head_of[head] < 0 || call->key_head_of[head] >= call->key_heads)
            return BAD_INDEX;
    i64 *firsts = scratch((count + 1) * (sizeof *firsts + heads * sizeof(struct delta_gates)));
    if (!firsts) return OUT_OF_MEMORY;
    const i64 runs = find_runs(&call->states, count, heads, call->key_dim * call->value_dim, firsts);
    if (runs < 0) return BAD_INDEX;
    struct delta_job job = {call, firsts, (struct delta_gates *)(firsts + count)};
    for_rows(delta_gates_row, &job, count, 128 * heads, threads);
    parallel(delta_tasks, &job, runs * heads * CEIL_DIV(call->value_dim, STATE_COLUMNS), threads);
    return DONE;
}
