// A causal depthwise convolution, and optionally SiLU, in one pass and in fp32.
//
// x has a row for each token. `taps` has a row for each tap, of which the last is the current token's.
// `reach` says how many rows before each one belong to its document.
#include "vectors.h"

namespace {

INLINE void add_product(float* sums, const float* a, const float* b, Index width) {
    by_vector(width, EACH_VECTOR(i, n) { store(sums + i, load(sums + i, n) + load(a + i, n) * load(b + i, n), n); });
}

// Calls `visit(tap, earlier row)` for each input of a row.
template <class Visit>
INLINE void by_tap(const Matrix& taps, const int64_t* reach, Index row, Visit visit) {
    for (Index back = 0; back < taps.rows && back <= reach[row]; back++) visit(taps.rows - 1 - back, row - back);
}

void mix(const Matrix& x, const Matrix& taps, const int64_t* reach, Index row, float* to, float* room) {
    memset(to, 0, 4 * x.columns);
    by_tap(taps, reach, row, [&](Index tap, Index from) {
        add_product(to, x.read(from, 0, x.columns, room), taps.at(tap), x.columns);
    });
}

}  // namespace

extern "C" void convolve(int threads, const Matrix& x, const Matrix& taps, const int64_t* reach, const Matrix& out,
                         Index with_silu) {
    const Index width = x.columns;
    by_row(threads, x.rows, 16, 2 * width, [&](Index row, Index, float* room) {
        float* to = out.place(row, 0, room);
        mix(x, taps, reach, row, to, room + width);
        if (with_silu) by_vector(width, EACH_VECTOR(i, n) { store(to + i, load(to + i, n) * sigmoid(load(to + i, n)), n); });
        out.write(row, 0, width, to);
    });
}

// `grad_taps` starts at zero. Each of its rows gets all taps' sums over an equal group of x's, whatever the threads.
extern "C" void convolve_backward(int threads, const Matrix& grad, const Matrix& x, const Matrix& taps,
                                  const int64_t* reach, const Matrix& grad_x, const Matrix& grad_taps, Index with_silu) {
    const Index width = x.columns, count = taps.rows, group_size = pieces(x.rows, grad_taps.rows);
    by_row(threads, x.rows, group_size, (count + 2) * width, [&](Index row, Index group, float* room) {
        // The gradients before SiLU of this row and the next few go round in the first rows of `room`.
        float *spare = room + count * width, *to = grad_x.place(row, 0, spare + width);
        auto mixed_grad = [&](Index of) { return room + of % count * width; };
        const Index end = smaller(x.rows, row + count);
        for (Index next = row % group_size ? row + count - 1 : row; next < end; next++) {
            float* sums = mixed_grad(next);
            if (with_silu) mix(x, taps, reach, next, sums, spare);
            const float* grads = grad.read(next, 0, width, spare);
            by_vector(width, EACH_VECTOR(i, n) {
                Floats d = load(grads + i, n);
                if (with_silu) {
                    Floats sum = load(sums + i, n), open = sigmoid(sum);
                    d *= open * (1 + sum * (1 - open));
                }
                store(sums + i, d, n);
            });
        }
        memset(to, 0, 4 * width);
        const float* input = x.read(row, 0, width, spare);
        for (Index next = row; next < end && next - row <= reach[next]; next++) {
            const Index tap = count - 1 - (next - row);
            add_product(to, mixed_grad(next), taps.at(tap), width);
            add_product(grad_taps.at(group, tap * width), mixed_grad(next), input, width);
        }
        grad_x.write(row, 0, width, to);
    });
}
