// Training's matmuls: general ones in 16-bit integers, and LoRA's thin ones in fp32.
#include "floats.h"
#include "matmul.h"

// For each of `count` triples (left, right, out): out = beta * out + alpha * left @ right. None is empty.
// With enough matmuls, each thread takes whole ones. There is no `bias` with a beta.
extern "C" void matmuls(int threads, const Matrix* triples, Index count, double alpha, double beta, const Matrix& bias,
                        Index is_symmetric, Index dithers) {
    const Terms terms{(float)alpha, (float)beta, bias.at(0), is_symmetric != 0, dithers != 0};
    auto one = [&](const Matrix* x, int team) { multiply(x[0], x[1].transposed(), x[2], terms, team); };
    const Index apart = count < 2 * threads ? 0 : count - count % threads;
    if (apart) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
        for (Index i = 0; i < apart; i++) one(triples + 3 * i, 1);
    }
    for (Index i = apart; i < count; i++) one(triples + 3 * i, threads);
}

// out = left @ right in fp32, where `right` and `out` have few columns, which are a multiple of TILE.
extern "C" void thin_matmul(int threads, const Matrix& left, const Matrix& right, const Matrix& out) {
    const bool transposed = left.column_step != 1;
    const Index height = transposed ? 96 : 24, depth = transposed ? 32 : 256;  // So the left operand is read in order.
#pragma omp parallel for num_threads(threads) schedule(static)
    for (Index row = 0; row < out.rows; row += height) {
        NoSubnormals fast;
        for (Index k = 0; k < left.columns; k += depth) {
            const Index rows = smaller(height, out.rows - row);
            for (Index ahead = k + depth; transposed && ahead < k + 2 * depth; ahead++)
                for (Index i = 0; i < rows; i += 16) __builtin_prefetch(left.at(row + i, ahead));
            multiply(Lines{left.at(row, k), transposed ? left.column_step : left.row_step}, transposed,
                     Lines{right.at(k), right.row_step}, Lines{out.at(row), out.row_step}, rows, out.columns,
                     smaller(depth, left.columns - k), k > 0);
        }
    }
}

extern "C" Index thin_multiple(int) { return TILE; }
