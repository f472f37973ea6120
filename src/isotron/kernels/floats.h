// Small matmuls in fp32, on operands as they lie. They serve attention and LoRA, whose matrices are too thin to pack.
#pragma once
#include "vectors.h"

namespace {

constexpr Index TILE = 2 * LANES;

struct Lines {
    float* data;
    Index step;
    float* operator[](Index line) const { return data + line * step; }
    Lines from(Index line) const { return {data + line * step, step}; }
};

// out[i][j] (+)= sum over k of left[i * row_step + k * term_step] * right[k][j]
template <int ROWS>
__attribute__((noinline)) void tiles(const float* left, Index row_step, Index term_step, Lines right, Lines out,
                                     Index columns, Index terms, bool adds) {
    for (Index column = 0; column < columns; column += TILE) {
        Floats sums[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int half = 0; half < 2; half++)
                sums[row][half] = adds ? load(out[row] + column + half * LANES) : Floats{};
        const float *a = left, *b = right.data + column;
        _Pragma("GCC unroll 2") for (Index k = 0; k < terms; k++, a += term_step, b += right.step) {
            Floats first = load(b), second = load(b + LANES);
            UNROLLED for (int row = 0; row < ROWS; row++) {
                sums[row][0] += a[row * row_step] * first;
                sums[row][1] += a[row * row_step] * second;
            }
        }
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int half = 0; half < 2; half++) store(out[row] + column + half * LANES, sums[row][half]);
    }
}

// The same for any number of rows. The columns are a multiple of TILE.
void multiply(Lines left, bool transposed, Lines right, Lines out, Index rows, Index columns, Index terms, bool adds) {
    const Index row_step = transposed ? 1 : left.step, term_step = transposed ? left.step : 1;
    Index row = 0;
    for (; row < rows / 12 * 12; row += 6)
        tiles<6>(left.data + row * row_step, row_step, term_step, right, out.from(row), columns, terms, adds);
    for (; row + 4 <= rows; row += 4)
        tiles<4>(left.data + row * row_step, row_step, term_step, right, out.from(row), columns, terms, adds);
    for (; row < rows; row++)
        tiles<1>(left.data + row * row_step, row_step, term_step, right, out.from(row), columns, terms, adds);
}

}  // namespace
