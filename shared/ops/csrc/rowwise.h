// The operations in which one thread takes a row from start to end.
#pragma once

enum { TASK_FLOATS = 16 * 1024 }; // less is not worth another thread

typedef void row_fn(const void *call, i64 row);

struct rows_job {
    row_fn *each;
    const void *call;
    i64 count, per_task;
};

static void row_tasks(const void *argument, struct tasks *tasks) {
    const struct rows_job *job = argument;
    FOR_TASKS(task, tasks) {
        i64 end = MIN(job->count, (task + 1) * job->per_task);
        for (i64 row = task * job->per_task; row < end; row++) job->each(job->call, row);
    }
}

static enum status for_rows(row_fn *each, const void *call, i64 count, i64 width, int threads) {
    struct rows_job job = {each, call, count, CEIL_DIV(TASK_FLOATS, MAX(width, 1))};
    parallel(row_tasks, &job, CEIL_DIV(count, job.per_task), threads);
    return DONE;
}

static void norm_row(const void *argument, i64 row) {
    const struct norm call = *(const struct norm *)argument;
    const i64 n = call.width;
    for (i64 start = 0; start < call.heads * n; start += n) {
        const float *x = row_of(call.x, row) + start;
        float *out = row_of(call.out, row) + start;
        vec sums[PARTS] = {0}, squares[PARTS] = {0};
        if (call.center) FOR_PARTS(i, part, n) sums[part] += load_some(x + i, n - i, 0);
        float mean = sum_of_parts(sums) / n;
        FOR_PARTS(i, part, n) {
            vec deviation = load_some(x + i, n - i, mean) - mean;
            squares[part] = fused(deviation, deviation, squares[part]);
        }
        float scale = 1 / __builtin_sqrtf(sum_of_parts(squares) / n + (float)call.eps);
        for (i64 i = 0; i < n; i += LANES) {
            vec y =
                (load_some(x + i, n - i, 0) - mean) * scale * load_some(call.weight + i, n - i, 0);
            if (call.bias) y += load_some(call.bias + i, n - i, 0);
            if (call.residual.data)
                y += load_some(row_of(call.residual, row) + start + i, n - i, 0);
            store_some(out + i, n - i, y);
        }
    }
}

static void gate_row(const void *argument, i64 row) {
    const struct gate call = *(const struct gate *)argument;
    const i64 n = call.width;
    float *x = row_of(call.x, row), *gates = row_of(call.gates, row);
    for (i64 i = 0; i < n; i += LANES) {
        vec gate = activated(call.activation, load_some(gates + i, n - i, 0));
        store_some(x + i, n - i, load_some(x + i, n - i, 0) * gate);
    }
}

// A task is a stretch of one row, since a step may have a single row of logits.
static void soft_cap_stretch(const void *argument, i64 task) {
    const struct soft_cap call = *(const struct soft_cap *)argument;
    const i64 stretches = CEIL_DIV(call.width, TASK_FLOATS), start = task % stretches * TASK_FLOATS;
    const i64 n = MIN(TASK_FLOATS, call.width - start);
    const float cap = call.cap, slope = -2 * LOG2_E / call.cap;
    float *x = row_of(call.x, task / stretches) + start;
    for (i64 i = 0; i < n; i += LANES) {
        bits raw = (bits)load_some(x + i, n - i, 0), sign = raw & 0x80000000;
        vec fade = power_of_two((vec)(raw ^ sign) * slope);
        store_some(x + i, n - i, (vec)((bits)((1 - fade) / (1 + fade) * cap) ^ sign));
    }
}

static enum status soft_cap(const struct soft_cap *call, int threads) {
    const i64 tasks = call->count * CEIL_DIV(call->width, TASK_FLOATS);
    return for_rows(soft_cap_stretch, call, tasks, call->width, threads);
}

static void rope_row(const void *argument, i64 row) {
    const struct rope call = *(const struct rope *)argument;
    const i64 n = call.half;
    for (i64 i = 0; i < n; i += LANES) {
        vec cos = load_some(row_of(call.cos, row) + i, n - i, 0);
        vec sin = load_some(row_of(call.sin, row) + i, n - i, 0);
        float *x = row_of(call.x, row) + i;
        for (i64 head = 0; head < call.heads; head++, x += call.head_dim) {
            vec low = load_some(x, n - i, 0), high = load_some(x + n, n - i, 0);
            store_some(x, n - i, low * cos - high * sin);
            store_some(x + n, n - i, high * cos + low * sin);
        }
    }
}
