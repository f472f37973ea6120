// Muon's update of small matrices in 16-bit integers. A thread takes a whole matrix, which stays in its cache.
#include "matmul.h"

namespace {

thread_local Scratch iterates;

INLINE Index size_of(const Matrix& x) { return x.rows * x.columns; }

double norm_of(const Matrix& x) {
    double squares = 0;
    for (Index row = 0; row < x.rows; row++) squares += dot(x.at(row), x.at(row), x.columns);
    return __builtin_sqrt(squares);
}

// A square matrix becomes a * identity + b * gram + c * itself.
void combine(const Matrix& square, const Matrix& gram, float a, float b, float c) {
    by_vector(size_of(square), EACH_VECTOR(i, n) {
        store(square.at(0) + i, c * load(square.at(0) + i, n) + b * load(gram.at(0) + i, n), n);
    });
    for (Index row = 0; row < square.rows; row++) *square.at(row, row) += a;
}

// `optim/muon.py` has the method. Each iteration is x <- p(x x^T) x, and all p commute. So for an oblong matrix,
// two iterations in a row can work on the small Gram matrix alone, and x is multiplied once by their product.
void orthogonalise(const Matrix& given, const Matrix& polynomials, float scale) {
    const bool is_tall = given.rows > given.columns;
    const Index side = smaller(given.rows, given.columns), iterations = polynomials.rows;
    // The first iteration stands alone, since its steep polynomial would magnify the Gram matrix's rounding most.
    auto joins_the_next = [&](Index index) { return size_of(given) >= 2 * side * side && index % 2 && index + 1 < iterations; };
    float* room = iterates.reserve(4 * side * side + size_of(given));
    auto square = [&](Index i) { return Matrix{room + i * side * side, side, side, side, 1}; };
    Matrix gram = square(0), polynomial = square(1), product = square(2), spare = square(3);
    Matrix x = given, next{room + 4 * side * side, given.rows, given.columns, given.columns, 1};
    auto symmetric = [](const Matrix& a, const Matrix& b, const Matrix& out) { multiply(a, b, out, {1, 0, nullptr, true}, 1); };
    auto swap = [](Matrix& a, Matrix& b) { const Matrix old = a; a = b, b = old; };
    const float inverse = 1 / __builtin_fmax(norm_of(x), 1e-7);
    by_vector(size_of(x), EACH_VECTOR(i, n) { store(x.at(0) + i, load(x.at(0) + i, n) * inverse, n); });
    for (Index index = 0; index < iterations; index++) {
        const Matrix wide = is_tall ? x.transposed() : x;
        const bool starts = !index || !joins_the_next(index - 1), is_last = index == iterations - 1;
        if (starts) symmetric(wide, wide, gram);
        symmetric(gram, gram, polynomial);
        const double bound = index || iterations == 5 ? 1 : __builtin_sqrt(__builtin_sqrt(__builtin_fmax(norm_of(polynomial), 1e-12)));
        const float* abc = polynomials.at(index);
        combine(polynomial, gram, abc[0] / bound, abc[1] / (bound * bound * bound), abc[2] / __builtin_pow(bound, 5));
        const bool ends = !joins_the_next(index);
        if (!ends) symmetric(polynomial, gram, spare), symmetric(polynomial, spare, gram);
        if (!starts) symmetric(polynomial, product, spare);
        swap(product, starts ? polynomial : spare);
        if (!ends) continue;
        const Terms terms{is_last ? scale : 1};
        is_tall ? multiply(x, product, next, terms, 1) : multiply(product, x.transposed(), next, terms, 1);
        swap(x, next);
    }
    if (x.data != given.data) memcpy(given.data, x.data, 4 * size_of(x));
}

}  // namespace

// The matrices are contiguous, and are replaced. `polynomials` has a row of (a, b, c) for each iteration.
extern "C" void orthogonalise_each(int threads, const Matrix* matrices, Index count, const Matrix& polynomials) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index i = 0; i < count; i++) {
        NoSubnormals fast;
        orthogonalise(matrices[i], polynomials, __builtin_sqrtf(__builtin_fmaxf(1, (float)matrices[i].rows / matrices[i].columns)));
    }
}

// Calls `visit(a, b, count)` on the vectors of each pair of contiguous matrices.
template <class Visit>
static void by_pair(int threads, const Matrix* pairs, Index count, Visit visit) {
    constexpr Index PIECE = 4096;
#pragma omp parallel num_threads(threads)
    for (const Matrix* pair = pairs; pair < pairs + 2 * count; pair += 2) {
#pragma omp for schedule(static) nowait
        for (Index start = 0; start < size_of(*pair); start += PIECE)
            by_vector(smaller(PIECE, size_of(*pair) - start),
                      EACH_VECTOR(i, n) { visit(pair[0].at(0) + start + i, pair[1].at(0) + start + i, n); });
    }
}

// Each pair is a gradient, which becomes what is to be orthogonalised, and its momentum buffer.
extern "C" void nesterov(int threads, const Matrix* pairs, Index count, double divisor, double momentum) {
    const float inverse = 1 / divisor, kept = momentum;
    by_pair(threads, pairs, count, [=](float* grads, float* buffers, Index n) __attribute__((always_inline)) {
        const Floats grad = load(grads, n) * inverse, buffer = grad + kept * (load(buffers, n) - grad);
        store(buffers, buffer, n), store(grads, grad + kept * (buffer - grad), n);
    });
}

// Each pair is a weight and its direction.
extern "C" void descend(int threads, const Matrix* pairs, Index count, double kept, double lr) {
    by_pair(threads, pairs, count, [=](float* weights, float* directions, Index n) __attribute__((always_inline)) {
        store(weights, load(weights, n) * (float)kept - load(directions, n) * (float)lr, n);
    });
}
