// Paged attention, with one arithmetic for prefill and decode.
//
// A sequence is cut at multiples of SPLIT. A query takes its softmax over each split alone, and
// the splits are merged from first to last. Tokens that only a neighbour in the tile can see get
// a share of exactly zero. So neither the neighbours nor who computed a split changes a bit.
//
// With a cache in pairs, queries and shares are rounded to bfloat16 too.
#pragma once

enum {
    SPLIT = 256,
    SPLIT_PAGES = SPLIT / PANEL,
    GROUP_QUERIES = 16 * TILE_ROWS,
    // A tile may store whole panels past the last that was asked for.
    SCORE_STRIDE = SPLIT + MAX_TILE_PANELS * PANEL + PANEL,
    VALUE_STRIDE = MAX_HEAD_DIM + PANEL,
    QUERY_STRIDE = MAX_HEAD_DIM + PANEL,
};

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

// One split of one KV head of a sequence.
struct split {
    i64 start;
    const char *blocks[SPLIT_PAGES + MAX_TILE_PANELS];
};

// What a tile reads of a split. The first to do so finds nothing in the CPU's caches, and gets
// `following`: it fetches the values while it scores, and the following keys while it weighs.
struct reading {
    const struct split *split, *following;
    i64 first, end, head_dim;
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

INLINE void add_terms(enum dtype dtype, int rows, bool fetching, struct tile tile, i64 count,
                      tile_sums sums) {
    if (fetching) return accumulate(dtype, rows, tile, 0, count, sums);
    for (; count >= UNROLL; count -= UNROLL, advance(dtype, rows, &tile, UNROLL))
        UNROLLED(k, UNROLL) add_term(dtype, rows, &tile, k, sums);
    for (; count > 0; count--, advance(dtype, rows, &tile, 1)) add_term(dtype, rows, &tile, 0, sums);
}

// Scores [rows][SCORE_STRIDE], for whole pages.
INLINE void score_tile(enum dtype dtype, int rows, bool fetching, struct reading reading,
                       const float *queries, float *scores) {
    const char *const *blocks = reading.split->blocks;
    const i64 keys = bytes_of_panel(dtype, reading.head_dim);
    struct tile tile = {queries, QUERY_STRIDE, .pace = CACHE_LINE};
    for (i64 page = reading.first / PANEL; page * PANEL < reading.end; page += TILE_PANELS(rows)) {
        tile_sums sums;
        UNROLLED(p, TILE_PANELS(rows)) {
            tile.panels[p] = blocks[page + p];
            tile.next[p] = reading.following ? blocks[page + p] + keys : blocks[page + p + 1];
        }
        clear_sums(rows, sums);
        add_terms(dtype, rows, fetching, tile, reading.head_dim / word_terms(dtype), sums);
        store_sums(rows, sums, scores + page * PANEL, SCORE_STRIDE);
    }
}

// Adds one token of a page in pairs, without the other one in its words.
INLINE void add_half_pair(int rows, struct tile tile, i64 token, tile_sums sums) {
    vec halves[MAX_TILE_PANELS][PARTS];
    advance(BF16_PAIRS, rows, &tile, token / 2);
    UNROLLED(p, TILE_PANELS(rows)) {
        UNROLLED(j, PARTS)
            halves[p][j] =
                (vec)((bits)load_part(BF16_PAIRS, tile.panels[p], j) & 0xFFFFu << token % 2 * 16);
        tile.panels[p] = (const char *)halves[p];
    }
    add_term(BF16_PAIRS, rows, &tile, 0, sums);
}

INLINE void add_part_of_page(enum dtype dtype, int rows, struct tile tile, i64 first, i64 end,
                             tile_sums sums) {
    const int terms = word_terms(dtype);
    if (first % terms) add_half_pair(rows, tile, first, sums);
    accumulate(dtype, rows, tile, CEIL_DIV(first, terms), end / terms, sums);
    if (end % terms) add_half_pair(rows, tile, end - 1, sums);
}

// Shares times values, into [rows][VALUE_STRIDE]. It reads no token outside the range, since
// zero times a stale NaN is NaN.
INLINE void value_tile(enum dtype dtype, int rows, bool fetching, struct reading reading,
                       const float *shares, float *values) {
    const char *const *blocks = reading.split->blocks;
    const i64 bytes = bytes_of_panel(dtype, PANEL), keys = bytes_of_panel(dtype, reading.head_dim);
    const i64 panels = CEIL_DIV(reading.head_dim, PANEL);
    struct tile tile = {.stride = SCORE_STRIDE, .pace = CACHE_LINE};
    for (i64 panel = 0; panel < panels; panel += TILE_PANELS(rows)) {
        tile_sums sums;
        clear_sums(rows, sums);
        for (i64 at = reading.first & -PANEL, page = at / PANEL; at < reading.end;
             at += PANEL, page++) {
            UNROLLED(p, TILE_PANELS(rows)) {
                i64 offset = MIN(panel + p, panels - 1) * bytes;
                tile.panels[p] = blocks[page] + keys + offset;
                tile.next[p] = offset + (reading.following ? reading.following->blocks[page]
                                                           : blocks[page + 2] + keys);
            }
            tile.rows = shares + at / word_terms(dtype);
            if (at >= reading.first && at + PANEL <= reading.end)
                add_terms(dtype, rows, fetching, tile, PANEL / word_terms(dtype), sums);
            else
                add_part_of_page(dtype, rows, tile, MAX(0, reading.first - at),
                                 MIN(PANEL, reading.end - at), sums);
        }
        store_sums(rows, sums, values + panel * PANEL, VALUE_STRIDE);
    }
}

// Most tiles of a prompt are full, and come after one that has fetched their split.
#define SPECIALISE_FETCHING(function, dtype, rows, reading, ...)                                   \
    if (rows == TILE_ROWS && !reading->following)                                                  \
        function(dtype, TILE_ROWS, false, *reading, __VA_ARGS__);                                  \
    else                                                                                           \
        SPECIALISE_ROWS(function, dtype, rows, true, *reading, __VA_ARGS__)

#define SPECIALISE_CACHE(function, dtype, ...)                                                     \
    if (dtype == F32) {                                                                            \
        SPECIALISE_FETCHING(function, F32, __VA_ARGS__)                                            \
    } else if (dtype == F16) {                                                                     \
        SPECIALISE_FETCHING(function, F16, __VA_ARGS__)                                            \
    } else if (is_paired(dtype)) {                                                                 \
        SPECIALISE_FETCHING(function, BF16_PAIRS, __VA_ARGS__)                                     \
    } else {                                                                                       \
        SPECIALISE_FETCHING(function, BF16, __VA_ARGS__)                                           \
    }

static __attribute__((noinline)) void score(enum dtype dtype, int rows,
                                            const struct reading *reading, const float *queries,
                                            float *scores) {
    SPECIALISE_CACHE(score_tile, dtype, rows, reading, queries, scores)
}

static __attribute__((noinline)) void weigh(enum dtype dtype, int rows,
                                            const struct reading *reading, const float *shares,
                                            float *values) {
    SPECIALISE_CACHE(value_tile, dtype, rows, reading, shares, values)
}

// Stores two vectors from term `at` on, in the form in which a tile multiplies them with the cache.
INLINE void store_operand(bool paired, float *row, i64 at, vec first, vec second) {
#ifdef MULTIPLIES_PAIRS
    if (paired) return store(row + at / 2, round_to_pairs(first, second));
#endif
    (void)paired, store(row + at, first), store(row + at + LANES, second);
}

// Turns scores into shares, between multiples of WAYS vectors, and returns their sum.
INLINE float exponentiate(bool paired, float *scores, i64 from, i64 to, float top) {
    vec totals[PARTS] = {0};
    for (i64 i = from; i < to; i += WAYS * LANES) {
        vec shares[WAYS];
        UNROLLED(w, WAYS) shares[w] = load(scores + i + w * LANES) - top;
        raise_two(shares, WAYS);
        UNROLLED(w, WAYS) totals[w % PARTS] += shares[w];
        UNROLLED(w, WAYS / 2)
            store_operand(paired, scores, i + 2 * w * LANES, shares[2 * w], shares[2 * w + 1]);
    }
    return sum_of_parts(totals);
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
