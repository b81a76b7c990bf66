// What a step's rows start from: their embeddings and their rotary angles.
#pragma once

INLINE const int32_t *token_at(const struct embed *call, i64 row) {
    return call->tokens + call->slots[row] * call->token_positions + call->positions[row];
}

// Up to LANES numbers, in the order in which they lie.
INLINE vec load_widened(enum dtype dtype, const char *p, i64 left) {
    if (dtype == F32) return load_some((const float *)p, left, 0);
    uint16_t halves[LANES] = {0};
    memcpy(halves, p, 2 * MIN(left, LANES));
    if (dtype == F16) return widen_f16((const char *)halves);
    bits words;
    UNROLLED(lane, LANES) words[lane] = (uint32_t)halves[lane] << 16;
    return (vec)words;
}

static void embed_row(const void *argument, i64 row) {
    const struct embed call = *(const struct embed *)argument;
    const i64 n = call.width, size = size_of(call.dtype);
    float *out = row_of(call.out, row);
    if (call.slots[row] == -1) {
        memset(out, 0, n * sizeof *out);
        return;
    }
    const char *source = call.table + *token_at(&call, row) * n * size;
    for (i64 i = 0; i < n; i += LANES) {
        vec some = load_widened(call.dtype, source + i * size, n - i);
        store_some(out + i, n - i, some * (float)call.scale);
    }
}

static enum status embed(const struct embed *call, int threads) {
    for (i64 row = 0; row < call->count; row++) {
        i64 slot = call->slots[row], position = call->positions[row];
        if (slot == -1) continue;
        if (slot < 0 || slot >= call->token_slots) return BAD_INDEX;
        if (position < 0 || position >= call->token_positions) return BAD_INDEX;
        if (*token_at(call, row) < 0 || *token_at(call, row) >= call->vocabulary) return BAD_INDEX;
    }
    return for_rows(embed_row, call, call->count, call->width, threads);
}

// To double precision, for 0 <= x < 2^26: quarter turns are taken off, and Taylor does the rest.
static void cosine_and_sine(double x, float *cosine, float *sine) {
    const i64 quarters = x * 0.6366197723675814 + 0.5;
    // Pi / 2 in three parts, of which the first two are so short that their products are exact.
    x = x - quarters * 0x1.921fb5p0 - quarters * 0x1.110b46p-26 - quarters * 0x1.1a62633145c07p-54;
    double c = 1, s = 1;
    UNROLLED(i, 9) {
        const int n = 18 - 2 * i;
        c = 1 - c * (x * x * (1.0 / (n * (n - 1))));
        s = 1 - s * (x * x * (1.0 / (n * (n + 1))));
    }
    const double turned[] = {c, -s * x, -c, s * x};
    *cosine = turned[quarters & 3], *sine = turned[(quarters + 3) & 3];
}

static void rope_angles_row(const void *argument, i64 row) {
    const struct rope_angles call = *(const struct rope_angles *)argument;
    float *cos = row_of(call.cos, row), *sin = row_of(call.sin, row);
    for (i64 i = 0; i < call.half; i++) {
        float position = call.positions[call.axes[i] * call.axis_stride + row];
        cosine_and_sine(position * call.frequencies[i], &cos[i], &sin[i]);
        cos[i] *= (float)call.gain, sin[i] *= (float)call.gain;
    }
}
