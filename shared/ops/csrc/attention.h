// Paged attention, with one arithmetic for prefill and decode.
//
// A sequence is cut at multiples of SPLIT. A query takes its softmax over each split alone, and
// the splits are merged from first to last. Tokens that only a neighbour in the tile can see get
// a share of exactly zero. So neither the neighbours nor who computed a split changes a bit.
#pragma once

#include "attention_tiles.h"

enum { GROUP_QUERIES = 16 * TILE_ROWS };

// Queries that read the same keys: some heads of one KV head, in consecutive rows of a sequence.
// They are numbered row by row.
struct group {
    i64 row, rows, head, heads;
    i64 first, end; // the positions that any of them sees
};

// A softmax over some of the tokens: the largest score, the sum of 2^(score - top), and the
// values weighted likewise.
struct partial {
    float top, total;
    _Alignas(64) float values[];
};

struct attention_job {
    const struct attention *call;
    const struct group *groups;
    i64 group_count;
    i64 width;      // head_dim, in whole panels
    i64 splits;     // if not 0, a task is one split of a group, and leaves its result in `partials`
    char *partials; // [rows][heads][splits]
};

INLINE i64 partial_bytes(i64 width) { return sizeof(struct partial) + width * sizeof(float); }

INLINE struct partial *partial_at(char *partials, i64 width, i64 index) {
    return (struct partial *)(partials + index * partial_bytes(width));
}

INLINE i64 first_seen(const struct attention *call, i64 row) {
    return call->window ? MAX(0, call->rows.positions[row] - call->window + 1) : 0;
}

INLINE i64 end_seen(const struct attention *call, i64 row) {
    return (i64)call->rows.last_visible[row] + 1;
}

// A partial with a total of 0 is empty, and its values are not read.
INLINE void merge(struct partial *into, float top, float total, const float *values, i64 width) {
    if (total == 0) return;
    if (into->total == 0) {
        into->top = top, into->total = total;
        for (i64 d = 0; d < width; d += LANES) store(into->values + d, load(values + d));
        return;
    }
    float both = MAX(top, into->top);
    vec old = power_of_two(splat(into->top - both)), new = power_of_two(splat(top - both));
    into->top = both, into->total = into->total * old[0] + total * new[0];
    for (i64 d = 0; d < width; d += LANES)
        store(into->values + d, fused(load(values + d), new, load(into->values + d) * old));
}

// Merges one split into the partials of the group's queries from `query` on.
static void attend_tile(const struct attention_job *job, const struct group *group,
                        const struct split *split, const struct split *following, i64 query,
                        int rows, const float *queries, char *partials) {
    const struct attention *call = job->call;
    _Alignas(64) float scores[TILE_ROWS][SCORE_STRIDE], values[TILE_ROWS][VALUE_STRIDE];
    float tops[TILE_ROWS], totals[TILE_ROWS];
    i64 firsts[TILE_ROWS], ends[TILE_ROWS], first = SPLIT, end = 0;
    for (int i = 0; i < rows; i++) {
        i64 row = group->row + (query + i) / group->heads;
        firsts[i] = MAX(0, first_seen(call, row) - split->start);
        ends[i] = MIN(SPLIT, end_seen(call, row) - split->start);
        if (firsts[i] < ends[i]) first = MIN(first, firsts[i]), end = MAX(end, ends[i]);
    }
    if (first >= end) return;

    const struct reading reading = {split, query ? NULL : following, first, end,
                                    call->cache.head_dim};
    score(call->cache.dtype, rows, &reading, queries + query * QUERY_STRIDE, scores[0]);
    const i64 from = first & -(WAYS * LANES), to = ROUND_UP(end, WAYS * LANES);
    for (int i = 0; i < rows; i++) {
        for (i64 t = from; t < MIN(firsts[i], to); t++) scores[i][t] = MINUS_INFINITY;
        for (i64 t = MAX(ends[i], from); t < to; t++) scores[i][t] = MINUS_INFINITY;
        tops[i] = firsts[i] < ends[i] ? largest_of(scores[i] + from, to - from) : 0;
    }
    for (int i = 0; i < rows; i++)
        totals[i] = exponentiate(is_paired(call->cache.dtype), scores[i], from, to, tops[i]);
    weigh(call->cache.dtype, rows, &reading, scores[0], values[0]);
    for (int i = 0; i < rows; i++)
        merge(partial_at(partials, job->width, query + i), tops[i], totals[i], values[i],
              job->width);
}

// Pages that the group does not see are replaced by ones that it does.
static struct split find_split(const struct attention *call, const struct group *group, i64 start) {
    struct split split = {start};
    const int32_t *pages = pages_of(&call->rows, group->row);
    for (i64 i = 0; i < SPLIT_PAGES + MAX_TILE_PANELS; i++) {
        i64 position = MIN(MAX(start + i * PANEL, group->first), group->end - 1);
        split.blocks[i] =
            block_of(&call->cache, call->kv_head_of[group->head], pages[position / PANEL]);
    }
    return split;
}

// The split that this thread is likely to need after the one at `start`.
static struct split split_after(const struct attention_job *job, const struct group *group,
                                i64 start) {
    if (start + SPLIT < group->end || group + 1 == job->groups + job->group_count)
        return find_split(job->call, group, start + SPLIT);
    return find_split(job->call, group + 1, group[1].first & -SPLIT);
}

INLINE float *head_of(const struct attention *call, struct matrix matrix,
                      const struct group *group, i64 query) {
    return row_of(matrix, group->row + query / group->heads) +
           (group->head + query % group->heads) * call->cache.head_dim;
}

// A group's queries and results lie a row apart, which no CPU foresees.
INLINE void prefetch_ends(const struct attention_job *job, const struct group *group, i64 first,
                          i64 end) {
    const struct attention *call = job->call;
    const struct group *next = MIN(group + 1, job->groups + job->group_count - 1);
    for (i64 query = first; query < end; query++) {
        prefetch_floats(head_of(call, call->out, group, query), call->cache.head_dim);
        prefetch_floats(head_of(call, call->q, next, query), call->cache.head_dim);
    }
}

// Fills `partials`, one for each of the group's queries, from the positions `start` up to `end`.
static void attend(const struct attention_job *job, const struct group *group, i64 start, i64 end,
                   char *partials) {
    const struct attention *call = job->call;
    const i64 count = group->rows * group->heads, n = call->cache.head_dim;
    const float scale = call->scale * LOG2_E;
    _Alignas(64) float queries[GROUP_QUERIES * QUERY_STRIDE];
    for (i64 i = 0; i < count; i++) {
        const float *q = head_of(call, call->q, group, i);
        for (i64 d = 0; d < n; d += 2 * LANES)
            store_operand(is_paired(call->cache.dtype), queries + i * QUERY_STRIDE, d,
                          load_some(q + d, n - d, 0) * scale,
                          load_some(q + d + LANES, n - d - LANES, 0) * scale);
        partial_at(partials, job->width, i)->total = 0;
    }
    for (struct split split = find_split(call, group, start); start < end; start += SPLIT) {
        const struct split following = split_after(job, group, start);
        for (i64 query = 0, height; query < count; query += height) {
            height = tile_height(count - query);
            if (start + SPLIT >= end) prefetch_ends(job, group, query, query + height);
            attend_tile(job, group, &split, &following, query, height, queries, partials);
        }
        split = following;
    }
}

static void conclude(const struct attention *call, i64 row, i64 head, const struct partial *all) {
    const i64 n = call->cache.head_dim;
    float *out = row_of(call->out, row) + head * n;
    for (i64 d = 0; d < n; d += LANES) // adding 0 drops the sign that a zero share can give a zero
        store_some(out + d, n - d, load(all->values + d) / all->total + 0.0f);
}

static void attention_tasks(const void *argument, struct tasks *tasks) {
    const struct attention_job *job = argument;
    _Alignas(
        64) char partials[GROUP_QUERIES * (sizeof(struct partial) + MAX_HEAD_DIM * sizeof(float))];
    FOR_TASKS(task, tasks) {
        const struct group *group = &job->groups[job->splits ? task / job->splits : task];
        i64 split = job->splits ? task % job->splits : group->first / SPLIT;
        i64 end = job->splits ? MIN(group->end, (split + 1) * SPLIT) : group->end;
        attend(job, group, split * SPLIT, end, partials);
        for (i64 i = 0; i < group->rows * group->heads; i++) {
            i64 row = group->row + i / group->heads, head = group->head + i % group->heads;
            const struct partial *partial = partial_at(partials, job->width, i);
            if (job->splits)
                memcpy(partial_at(job->partials, job->width,
                                  (row * job->call->heads + head) * job->splits + split),
                       partial, partial_bytes(job->width));
            else
                conclude(job->call, row, head, partial);
        }
    }
}

static void merge_splits(const void *argument, i64 query) {
    const struct attention_job *job = argument;
    struct partial *all = partial_at(job->partials, job->width, query * job->splits);
    for (i64 split = 1; split < job->splits; split++) {
        const struct partial *next = partial_at((char *)all, job->width, split);
        merge(all, next->top, next->total, next->values, job->width);
    }
    conclude(job->call, query / job->call->heads, query % job->call->heads, all);
}

// Whether `row` holds the token after the one in the row before of the same sequence.
static bool continues(const struct attention *call, i64 row) {
    const struct rows *rows = &call->rows;
    return row < call->count && rows->slots[row] == rows->slots[row - 1] &&
           rows->positions[row] - 1 == rows->positions[row - 1];
}

// Returns the number of groups, or -1 if an index is out of range. `groups` may be NULL.
static i64 form_groups(const struct attention *call, struct group *groups) {
    i64 count = 0;
    for (i64 head = 0, heads; head < call->heads; head += heads) {
        i64 kv_head = call->kv_head_of[head];
        if (kv_head < 0 || kv_head >= call->cache.kv_heads) return -1;
        for (heads = 1; head + heads < call->heads && heads < GROUP_QUERIES; heads++)
            if (call->kv_head_of[head + heads] != kv_head) break;
        for (i64 row = 0; row < call->count; count++) {
            struct group group = {row, 0, head, heads, first_seen(call, row), 0};
            do {
                if (call->rows.last_visible[row] < call->rows.positions[row]) return -1;
                group.end = MAX(group.end, end_seen(call, row));
                group.rows++, row++;
            } while ((group.rows + 1) * heads <= GROUP_QUERIES && continues(call, row));
            if (groups)
                groups[count] = group;
            else if (!is_mapped(&call->cache, &call->rows, group.row, group.first, group.end - 1))
                return -1;
        }
    }
    return count;
}

static enum status attention(const struct attention *padded, int threads) {
    struct attention real = *padded, *call = &real;
    while (real.count && is_padding(&real.rows, real.count - 1))
        memset(row_of(real.out, --real.count), 0, real.heads * real.cache.head_dim * sizeof(float));
    i64 count = form_groups(call, NULL), queries = call->count * call->heads;
    if (count <= 0) return count ? BAD_INDEX : DONE;
    struct attention_job job = {call, .group_count = count,
                                .width = ROUND_UP(call->cache.head_dim, PANEL)};
    // A few decoding rows are too few groups to keep all threads busy, so share out their splits.
    if (threads > 1 && count < 8 * threads && queries <= 16 * count)
        for (i64 row = 0; row < call->count; row++)
            job.splits = MAX(job.splits, CEIL_DIV(end_seen(call, row), SPLIT));
    if (job.splits == 1) job.splits = 0;

    i64 bytes = queries * job.splits * partial_bytes(job.width);
    job.partials = scratch(bytes + count * sizeof(struct group));
    if (!job.partials) return OUT_OF_MEMORY;
    struct group *groups = (struct group *)(job.partials + bytes);
    form_groups(call, groups);
    job.groups = groups;
    parallel(attention_tasks, &job, count * MAX(job.splits, 1), threads);
    if (job.splits) for_rows(merge_splits, &job, queries, job.splits * job.width, threads);
    return DONE;
}
