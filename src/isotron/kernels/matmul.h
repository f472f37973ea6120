// A matmul in 16-bit integers, from fp32 to fp32, cut to fit the caches. `integers.h` has the number format.
#pragma once
#include "integers.h"

namespace {

constexpr Index TASK_ROWS = 96, TASK_COLUMNS = 256;    // In a core's own cache.
constexpr Index PASS_SIZE = 2304, PASS_STRETCHES = 4;  // In the shared cache.
constexpr Index TASKS_A_THREAD = 8;
constexpr Index NARROW = 640;  // With so few columns, even half a task's rows repay reading the whole right operand.

// out = beta * out + alpha * the matmul + a bias. With `is_symmetric`, tiles above the diagonal are left out.
// With `dithers`, the left operand is dithered as it is rounded.
struct Terms {
    float alpha = 1, beta = 0;
    const float* bias = nullptr;
    bool is_symmetric = false, dithers = false;
};

// The rows of `out` from `top` to `bottom`, in the columns from `start` to `end`. `left` is the panel of the top
// row, and `corner` the row on which the diagonal meets the first column.
void task(const float* lefts, bool by_row, Rights rights, const Matrix& out, Index top, Index bottom, Index start,
          Index end, Terms terms, Index corner) {
    const auto multiply = by_row ? tile<TILE_ROWS, true> : tile<TILE_ROWS, false>;
    const Index pairs = rights.pairs, panel = TILE_COLUMNS * (pairs + 2);
    const Index share = rounded_up(pieces(panel, pieces(bottom - top, TILE_ROWS)), 16);
    const float beta = terms.bias ? 1 : terms.beta;
    for (Index column = start; column < smaller(end, out.columns); column += TILE_COLUMNS) {
        const float *right = rights.units(column), *left = lefts, *coming = right + panel;
        const Index columns = smaller(TILE_COLUMNS, out.columns - column);
        for (Index row = top; row < bottom; row += TILE_ROWS, left += TILE_ROWS * (pairs + 2)) {
            if (terms.is_symmetric && row + TILE_ROWS <= corner + column) continue;
            for (const float* stop = coming + share; coming < stop; coming += 16) __builtin_prefetch(coming, 0, 2);
            const Index rows = smaller(TILE_ROWS, bottom - row);
            for (Index i = 0; terms.bias && i < rows; i++)
                by_vector(columns, EACH_VECTOR(j, n) { store(out.at(row + i, column + j), load(terms.bias + column + j, n), n); });
            auto whole = [&](float* to, Index step, float kept) { multiply(left, right, pairs, to, step, terms.alpha, kept, nullptr, 0); };
            if (rows == TILE_ROWS && columns == TILE_COLUMNS)
                whole(out.at(row, column), out.row_step, beta);
            else
                cut_tile(out.at(row, column), out.row_step, rows, columns, beta, whole);
        }
    }
}

// Copies the rows from `top` of the lower triangle into the upper one.
void mirror(const Matrix& x, Index top) {
    const Index rows = smaller(LANES, x.rows - top);
    for (Index column = 0; column < top; column += LANES) {
        Floats block[LANES];
        UNROLLED for (Index i = 0; i < LANES; i++) block[i] = load(x.at(top + smaller(i, rows - 1), column));
        transpose(block);
        UNROLLED for (Index i = 0; i < LANES; i++) store(x.at(column + i, top), block[i], rows);
    }
    for (Index row = top; row < top + rows; row++)
        for (Index column = top; column < row; column++) *x.at(column, row) = *x.at(row, column);
}

// Both operands have the terms of the sums as their columns. Each pass packs a part of both, and multiplies them.
void multiply(const Matrix& left, const Matrix& right, const Matrix& out, Terms terms, int threads) {
    const Index stretch = even_size(left.columns, STRETCH, 2 * LANES), pairs = stretch / 2;
    const bool by_row = left.column_step == 1;
    // With rows enough for all, a thread packs the ones that it multiplies, and they stay in its cache.
    const Index wanted = threads == 1 ? 1 : TASKS_A_THREAD * threads;
    const Index own = even_size(out.rows, smaller(TASK_ROWS, rounded_up(pieces(out.rows, wanted), TILE_ROWS)), TILE_ROWS);
    const bool own_rows = threads == 1 || out.rows >= wanted * (out.columns <= NARROW ? TASK_ROWS / 2 : TASK_ROWS);
    const Index height = own_rows ? out.rows : even_size(out.rows, PASS_SIZE, TASK_ROWS);
    const Index width = even_size(out.columns, PASS_SIZE, TILE_COLUMNS);
    const Index across = pieces(2 * wanted, pieces(height, TASK_ROWS));
    const Index task_columns = smaller(TASK_COLUMNS, rounded_up(pieces(width, across), TILE_COLUMNS));
    const Index left_size = own_rows ? 0 : Lefts::size(height, pairs), size = left_size + Rights::size(width, pairs);
    uint32_t* room = (uint32_t*)scratch.reserve(PASS_STRETCHES * size);
    auto lefts = [&](Index s) { return Lefts{room + s * size, pairs}; };
    auto rights = [&](Index s) { return Rights{room + s * size + left_size, pairs}; };
    Shares packing(threads), multiplying(threads);
#pragma omp parallel num_threads(threads)
    {
        NoSubnormals fast;
        for (Index k = 0; k < left.columns; k += PASS_STRETCHES * stretch)
        for (Index top = 0; top < out.rows; top += height)
        for (Index start = 0; start < out.columns; start += width) {
            const Matrix ours = part_of(out, top, height, start, width);
            const Index stretches = smaller(PASS_STRETCHES, pieces(left.columns - k, stretch));
            auto terms_of = [&](Index s) {
                if (k || s) return Terms{terms.alpha, 1, nullptr, terms.is_symmetric};
                return Terms{terms.alpha, terms.beta, terms.bias ? terms.bias + start : nullptr, terms.is_symmetric};
            };
            // What the pass before has packed may still serve.
            const Index left_packs = own_rows || start ? 0 : pieces(ours.rows, PACKED_AT_ONCE);
            const Index right_rows = even_size(ours.columns, PACKED_AT_ONCE, TILE_COLUMNS);
            const Index packs = left_packs + (top && width >= out.columns ? 0 : pieces(ours.columns, right_rows));
            packing.each(stretches * packs, [&](Index number) {
                const Index s = number / packs, pack = number % packs, term = k + s * stretch;
                if (const Index first = pack * PACKED_AT_ONCE; pack < left_packs)
                    return lefts(s).pack(first, part_of(left, top + first, smaller(PACKED_AT_ONCE, ours.rows - first), term, stretch), terms.dithers);
                const Index first = (pack - left_packs) * right_rows;
                rights(s).pack(first, part_of(right, start + first, smaller(right_rows, ours.columns - first), term, stretch));
            });
#pragma omp master
            multiplying.reset();
#pragma omp barrier
            const Index band = own_rows ? own : TASK_ROWS, columns = own_rows ? width : task_columns;
            const Index in_a_band = pieces(ours.columns, columns);
            multiplying.each(pieces(ours.rows, band) * in_a_band, [&](Index number) {
                const Index row = number / in_a_band * band, column = number % in_a_band * columns;
                alignas(64) uint32_t words[TASK_ROWS * (STRETCH / 2 + 2)];
                for (Index s = 0; s < stretches; s++) {
                    if (own_rows) Lefts{words, pairs}.pack(0, part_of(left, row, own, k + s * stretch, stretch), terms.dithers);
                    task(own_rows ? (float*)words : lefts(s).units(row), by_row, rights(s), ours, row,
                         smaller(row + band, ours.rows), column, column + columns, terms_of(s), start - top);
                }
            });
#pragma omp master
            packing.reset();
#pragma omp barrier
        }
#pragma omp for schedule(dynamic) nowait
        for (Index top = 0; top < out.rows * terms.is_symmetric; top += LANES) mirror(out, top);
    }
}

}  // namespace
