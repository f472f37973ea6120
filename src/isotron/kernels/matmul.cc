// Matmuls in 16-bit integers, from fp32 to fp32. `integers.h` has the number format.
#include "integers.h"

namespace {

constexpr Index TASK_ROWS = 96, TASK_COLUMNS = 256;    // In a core's own cache.
constexpr Index PASS_SIZE = 2304, PASS_STRETCHES = 2;  // In the shared cache.
constexpr Index TASKS_A_THREAD = 8;

// TASK_ROWS rows of `out` from `top` on, in the columns from `start` to `end`. The panels' rows are out's.
void task(Lefts lefts, bool by_row, Rights rights, const Matrix& out, Index top, Index start, Index end, float alpha,
          float beta) {
    const auto multiply = by_row ? tile<TILE_ROWS, true> : tile<TILE_ROWS, false>;
    const Index bottom = smaller(top + TASK_ROWS, out.rows), panel = TILE_COLUMNS * (rights.pairs + 2);
    const Index share = rounded_up(pieces(panel, pieces(bottom - top, TILE_ROWS)), 16);
    for (Index column = start; column < smaller(end, out.columns); column += TILE_COLUMNS) {
        const float *right = rights.units(column), *left = lefts.units(top), *coming = right + panel;
        const Index columns = smaller(TILE_COLUMNS, out.columns - column);
        for (Index row = top; row < bottom; row += TILE_ROWS, left += TILE_ROWS * (lefts.pairs + 2)) {
            for (const float* stop = coming + share; coming < stop; coming += 16) __builtin_prefetch(coming, 0, 2);
            auto whole = [&](float* to, Index step, float kept) { multiply(left, right, lefts.pairs, to, step, alpha, kept); };
            if (row + TILE_ROWS <= bottom && columns == TILE_COLUMNS)
                whole(out.at(row, column), out.row_step, beta);
            else
                cut_tile(out.at(row, column), out.row_step, smaller(TILE_ROWS, bottom - row), columns, beta, whole);
        }
    }
}

// Both operands have the terms of the sums as their columns. Each pass packs a part of both, and multiplies them.
void multiply(const Matrix& left, const Matrix& right, const Matrix& out, float alpha, float beta, int threads) {
    const Index stretch = even_size(left.columns, STRETCH, 2 * LANES), pairs = stretch / 2;
    const bool by_row = left.column_step == 1;
    // With rows enough for all, a thread packs the ones that it multiplies, and they stay in its cache.
    const bool own_rows = out.rows >= TASKS_A_THREAD * threads * TASK_ROWS;
    const Index height = own_rows ? out.rows : even_size(out.rows, PASS_SIZE, TASK_ROWS);
    const Index width = even_size(out.columns, PASS_SIZE, TILE_COLUMNS);
    const Index across = pieces(2 * TASKS_A_THREAD * threads, pieces(height, TASK_ROWS));
    const Index task_columns = smaller(TASK_COLUMNS, rounded_up(pieces(width, across), TILE_COLUMNS));
    const Index left_size = own_rows ? 0 : Lefts::size(height, pairs), size = left_size + Rights::size(width, pairs);
    uint32_t* room = (uint32_t*)scratch.reserve(PASS_STRETCHES * size);
    auto lefts = [&](Index s) { return Lefts{room + s * size, pairs}; };
    auto rights = [&](Index s) { return Rights{room + s * size + left_size, pairs}; };
#pragma omp parallel num_threads(threads)
    {
        NoSubnormals fast;
        for (Index k = 0; k < left.columns; k += PASS_STRETCHES * stretch)
        for (Index top = 0; top < out.rows; top += height)
        for (Index start = 0; start < out.columns; start += width) {
            const Matrix ours = part_of(out, top, height, start, width);
            const Index stretches = smaller(PASS_STRETCHES, pieces(left.columns - k, stretch));
            // What the pass before has packed may still serve.
            const Index left_packs = own_rows || start ? 0 : pieces(ours.rows, PACKED_AT_ONCE);
            const Index right_packs = top && width >= out.columns ? 0 : pieces(ours.columns, PACKED_AT_ONCE);
#pragma omp for schedule(dynamic) collapse(2)
            for (Index s = 0; s < stretches; s++)
                for (Index pack = 0; pack < left_packs + right_packs; pack++) {
                    Index first = (pack < left_packs ? pack : pack - left_packs) * PACKED_AT_ONCE;
                    Index rows = smaller(PACKED_AT_ONCE, (pack < left_packs ? ours.rows : ours.columns) - first);
                    if (pack < left_packs)
                        lefts(s).pack(first, part_of(left, top + first, rows, k + s * stretch, stretch));
                    else
                        rights(s).pack(first, part_of(right, start + first, rows, k + s * stretch, stretch));
                }
            if (own_rows) {
#pragma omp for schedule(dynamic)
                for (Index row = 0; row < ours.rows; row += TASK_ROWS)
                    for (Index s = 0; s < stretches; s++) {
                        alignas(64) uint32_t own[TASK_ROWS * (STRETCH / 2 + 2) + LANES];
                        const Lefts panels{own, pairs};
                        panels.pack(0, part_of(left, row, TASK_ROWS, k + s * stretch, stretch));
                        const Matrix band = part_of(ours, row, TASK_ROWS, 0, width);
                        task(panels, by_row, rights(s), band, 0, 0, width, alpha, k || s ? 1 : beta);
                    }
                continue;
            }
#pragma omp for schedule(dynamic) collapse(2)
            for (Index row = 0; row < ours.rows; row += TASK_ROWS)
                for (Index column = 0; column < ours.columns; column += task_columns)
                    for (Index s = 0; s < stretches; s++)
                        task(lefts(s), by_row, rights(s), ours, row, column, column + task_columns, alpha, k || s ? 1 : beta);
        }
    }
}

}  // namespace

// For each of `count` triples (left, right, out): out = beta * out + alpha * left @ right. None is empty.
// With enough matmuls, each thread takes whole ones.
extern "C" void matmuls(int threads, const Matrix* triples, Index count, double alpha, double beta) {
    auto one = [&](const Matrix* x, int team) { multiply(x[0], x[1].transposed(), x[2], alpha, beta, team); };
    const Index apart = count < 2 * threads ? 0 : count - count % threads;
    if (apart) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
        for (Index i = 0; i < apart; i++) one(triples + 3 * i, 1);
    }
    for (Index i = apart; i < count; i++) one(triples + 3 * i, threads);
}
