// Causal attention in fp32 that never holds more than one block of queries' scores.
//
// Scores lie by key, with the block's queries across the lanes, so a softmax needs no sum across a vector.
// A task is one key head of one sequence with all its query heads, or one of its `parts`, which take turns
// at the blocks of queries. The caller adds up the parts' gradients, so no sum depends on the threads.
#include "floats.h"

namespace {

constexpr Index QUERIES = 32, KEYS = 48;  // In one block.
constexpr Index VECTORS = QUERIES / LANES;

// Tensors have a row for each token, in which the heads follow each other.
struct Problem {
    const Matrix &q, &k, &v;
    const int64_t *first_keys, *gaps;  // A token's gap is the start and the end of the keys that it skips.
    Index length, size, parts;
    float cap;  // Of the scores, or 0.
    Index key_heads = k.columns / size, group = q.columns / k.columns, value_size = v.columns / key_heads;
    float scale = 1 / __builtin_sqrtf(size);
};

// A thread's copies of one key head, and of one block of queries. All are padded with zeros.
struct Work {
    const Problem& of;
    Index top, key_head, part;  // The sequence's first row.
    Index padded = rounded_up(of.length, QUERIES), size = rounded_up(of.size, TILE);
    Index value_size = rounded_up(of.value_size, TILE), widest = larger(size, value_size);
    float* free = scratch.reserve((4 * padded + 4 * QUERIES) * (widest + 16) + (padded + 2 * widest + 2 * KEYS) * QUERIES);
    Lines keys = head(of.k, key_head, of.size, 0, padded, 1), values = head(of.v, key_head, of.value_size, 0, padded, 1);
    Index start = 0, end = 0, earliest = 0, unbounded_from = 0;
    Index skip_start = 0, skip_end = 0, gaps_start = 0, gaps_end = 0;  // What all of the block's gaps cover, and any.
    Floats places[VECTORS] = {}, firsts[VECTORS] = {}, gap_starts[VECTORS] = {}, gap_ends[VECTORS] = {};

    Lines take(Index count, Index step) { return {(free += count * step) - count * step, step}; }
    // An odd number of cache lines apart, or a column would crowd into a few of the cache's sets.
    Lines take_rows(Index count, Index width) { return take(count, rounded_up(width, TILE) | 16); }

    Lines head(const Matrix& x, Index index, Index width, Index first, Index count, float factor) {
        Lines to = take_rows(count, width);
        for (Index i = 0; i < count; i++) {
            const Index given = first + i < of.length ? width : 0;
            const float* from = x.read(top + first + i, index * width, given, to[i]);
            for (Index j = 0; j < rounded_up(width, TILE); j += LANES) store(to[i] + j, load(from + j, given - j) * factor);
        }
        return to;
    }

    Lines across(Lines rows, Index width) {
        Lines to = take(width, QUERIES);
        for (Index i = 0; i < QUERIES; i += 8)
            for (Index j = 0; j < width; j++)
                UNROLLED for (Index row = i; row < i + 8; row++) to[j][row] = rows[row][j];
        return to;
    }

    void find_gaps() {
        skip_start = earliest, skip_end = start, gaps_start = end, gaps_end = 0;
        for (Index i = 0; i < QUERIES; i++) {
            const int64_t* gap = of.gaps + 2 * (top + smaller(start + i, end - 1));
            gap_starts[i / LANES][i % LANES] = gap[0], gap_ends[i / LANES][i % LANES] = gap[1];
            skip_start = larger(skip_start, rounded_up(gap[0], 4)), skip_end = smaller(skip_end, gap[1] / 4 * 4);
            if (gap[0] < gap[1]) gaps_start = smaller(gaps_start, gap[0]), gaps_end = larger(gaps_end, gap[1]);
        }
        if (skip_start == earliest) earliest = larger(earliest, skip_end);
        if (skip_start >= skip_end || earliest == skip_end) skip_start = skip_end = 0;
    }

    // Calls `visit(query head)` for each block, and takes back the memory that it took.
    template <class Visit>
    void by_block(Visit visit) {
        for (start = part * QUERIES; start < of.length; start += of.parts * QUERIES) {
            end = smaller(start + QUERIES, of.length), earliest = start, unbounded_from = 0;
            for (Index i = 0; i < QUERIES; i++) {
                Index place = smaller(start + i, end - 1);
                Index first = of.first_keys ? larger(0, smaller(place, of.first_keys[top + place])) : 0;
                places[i / LANES][i % LANES] = place, firsts[i / LANES][i % LANES] = first;
                earliest = smaller(earliest, first / 4 * 4), unbounded_from = larger(unbounded_from, first);
            }
            if (of.gaps) find_gaps();
            for (Index index = key_head * of.group; index < (key_head + 1) * of.group; index++) {
                float* before = free;
                visit(index);
                free = before;
            }
        }
    }

    // Calls `visit(first, count)` for each block of the keys that these queries can see.
    template <class Visit>
    void by_keys(Visit visit) const {
        const Index last = rounded_up(end, 4);
        for (Index first = earliest, count; first < last; first = first + count == skip_start ? skip_end : first + count)
            visit(first, count = smaller(KEYS, (first < skip_start ? skip_start : last) - first));
    }

    void score(Lines queries_across, Index first, Index count, Lines scores) const {
        multiply(keys.from(first), false, queries_across, scores, count, QUERIES, of.size, false);
        for (Index i = 0; of.cap && i < count * QUERIES; i += LANES)
            store(scores.data + i, of.cap * hyperbolic_tangent(load(scores.data + i) * (1 / of.cap)));
        for (Index key = first; key < first + count; key++)
            for (Index i = 0; i < VECTORS && (key > start || key < unbounded_from); i++) {
                float* at = scores[key - first] + i * LANES;
                store(at, (float)key <= places[i] && (float)key >= firsts[i] ? load(at) : filled(-INFINITE));
            }
        for (Index key = larger(first, gaps_start); key < smaller(first + count, gaps_end); key++)
            for (Index i = 0; i < VECTORS; i++) {
                float* at = scores[key - first] + i * LANES;
                store(at, (float)key >= gap_starts[i] && (float)key < gap_ends[i] ? filled(-INFINITE) : load(at));
            }
    }

    void write(const Matrix& x, Index index, Index width, Index first, Index last, Lines rows) const {
        for (Index i = first; i < last; i++) x.write(top + i, index * width, width, rows[i - first]);
    }
};

INLINE void scale_row(float* row, Index width, float factor) {
    for (Index j = 0; j < width; j += LANES) store(row + j, load(row + j) * factor);
}

template <class Visit>
void by_key_head(int threads, const Problem& problem, Visit visit) {
    Shares shares(threads);
#pragma omp parallel num_threads(threads)
    shares.each(problem.q.rows / problem.length * problem.key_heads * problem.parts, [&](Index task) {
        NoSubnormals fast;
        const Index head = task / problem.parts;
        Work work{problem, head / problem.key_heads * problem.length, head % problem.key_heads, task % problem.parts};
        visit(work);
    });
}

}  // namespace

// `log_sums` has a column for each query head, and gets the log of each softmax's denominator.
// `sinks` may have one row, with a further logit for each head.
extern "C" void attention(int threads, const Matrix& q, const Matrix& k, const Matrix& v, const int64_t* first_keys,
                          const int64_t* gaps, const Matrix& sinks, const Matrix& out, const Matrix& log_sums,
                          Index length, Index size, Index parts, double cap) {
    const Problem of{q, k, v, first_keys, gaps, length, size, parts, (float)cap};
    by_key_head(threads, of, [&](Work& work) {
        work.by_block([&](Index head) {
            Lines queries = work.across(work.head(q, head, size, work.start, QUERIES, of.scale), size);
            Lines scores = work.take(work.padded, QUERIES), mixed = work.take_rows(QUERIES, of.value_size);
            Floats tops[VECTORS], sums[VECTORS] = {};
            const float sink = sinks.data ? *sinks.at(0, head) : -INFINITE;
            for (Floats& top : tops) top = filled(sink);
            work.by_keys([&](Index first, Index count) {
                work.score(queries, first, count, scores.from(first));
                for (Index key = first; key < first + count; key++)
                    UNROLLED for (Index i = 0; i < VECTORS; i++) tops[i] = maximum(tops[i], load(scores[key] + i * LANES));
            });
            for (Index i = 0; sinks.data && i < VECTORS; i++) sums[i] = exponential(sink - tops[i]);
            work.by_keys([&](Index first, Index count) {
                for (Index key = first; key < first + count; key++)
                    UNROLLED for (Index i = 0; i < VECTORS; i++) {
                        Floats weight = exponential(load(scores[key] + i * LANES) - tops[i]);
                        sums[i] += weight;
                        store(scores[key] + i * LANES, weight);
                    }
                multiply(scores.from(first), true, work.values.from(first), mixed, QUERIES, work.value_size, count,
                         first > work.earliest);
            });
            for (Index i = 0; i < work.end - work.start; i++) {
                const float sum = sums[i / LANES][i % LANES];
                scale_row(mixed[i], work.value_size, 1 / sum);
                *log_sums.at(work.top + work.start + i, head) = tops[i / LANES][i % LANES] + __builtin_logf(sum);
            }
            work.write(out, head, of.value_size, work.start, work.end, mixed);
        });
    });
}

// `grad_k` and `grad_v` have all the rows once for each part.
extern "C" void attention_backward(int threads, const Matrix& grad, const Matrix& q, const Matrix& k, const Matrix& v,
                                   const int64_t* first_keys, const int64_t* gaps, const Matrix& out,
                                   const Matrix& log_sums, const Matrix& grad_q, const Matrix& grad_k,
                                   const Matrix& grad_v, Index length, Index size, Index parts, double cap) {
    const Problem of{q, k, v, first_keys, gaps, length, size, parts, (float)cap};
    by_key_head(threads, of, [&](Work& work) {
        Lines grad_keys = work.take_rows(work.padded, size), grad_values = work.take_rows(work.padded, of.value_size);
        memset(grad_keys.data, 0, 4 * (work.free - grad_keys.data));
        work.by_block([&](Index head) {
            Lines queries = work.head(q, head, size, work.start, QUERIES, of.scale);
            Lines grads = work.head(grad, head, of.value_size, work.start, QUERIES, 1);
            Lines results = work.head(out, head, of.value_size, work.start, QUERIES, 1);
            Lines queries_across = work.across(queries, size), grads_across = work.across(grads, of.value_size);
            Lines weights = work.take(KEYS, QUERIES), grad_scores = work.take(KEYS, QUERIES);
            Lines grad_queries = work.take_rows(QUERIES, size);
            Floats logs[VECTORS], means[VECTORS];
            for (Index i = 0; i < QUERIES; i++) {
                const bool is_real = work.start + i < work.end;
                logs[i / LANES][i % LANES] = is_real ? *log_sums.at(work.top + work.start + i, head) : 0;
                means[i / LANES][i % LANES] = dot(grads[i], results[i], work.value_size);
            }
            work.by_keys([&](Index first, Index count) {
                work.score(queries_across, first, count, weights);
                multiply(work.values.from(first), false, grads_across, grad_scores, count, QUERIES, of.value_size, false);
                for (Index key = 0; key < count; key++)
                    UNROLLED for (Index i = 0; i < VECTORS; i++) {
                        Floats score = load(weights[key] + i * LANES), weight = exponential(score - logs[i]);
                        store(weights[key] + i * LANES, weight);
                        if (of.cap) {  // A masked score counts as the lowest, where the cap's slope is 0.
                            Floats squashed = maximum(score * (1 / of.cap), filled(-1));
                            weight *= 1 - squashed * squashed;
                        }
                        store(grad_scores[key] + i * LANES, weight * (load(grad_scores[key] + i * LANES) - means[i]));
                    }
                multiply(weights, false, grads, grad_values.from(first), count, work.value_size, QUERIES, true);
                multiply(grad_scores, false, queries, grad_keys.from(first), count, work.size, QUERIES, true);
                multiply(grad_scores, true, work.keys.from(first), grad_queries, QUERIES, work.size, count,
                         first > work.earliest);
            });
            for (Index i = 0; i < QUERIES; i++) scale_row(grad_queries[i], work.size, of.scale);
            work.write(grad_q, head, size, work.start, work.end, grad_queries);
        });
        work.top += work.part * q.rows;
        work.write(grad_k, work.key_head, size, 0, length, grad_keys);
        work.write(grad_v, work.key_head, of.value_size, 0, length, grad_values);
    });
}
