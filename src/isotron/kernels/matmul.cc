// Matrix matmuls in 16-bit integers, from fp32 to fp32. x86 multiplies twice as many of them in a cycle.
//
// A sum is cut into stretches of at most STRETCH terms. Within a stretch, each row of the left matrix and each
// column of the right is scaled to the length LENGTH and rounded. By Cauchy-Schwarz their matmul then fits
// 32 bits, whatever the values. Stretches are added in fp32 and in order, so threads change no bit.
#include "vectors.h"

namespace {

constexpr float LENGTH = 32000;
constexpr Index STRETCH = 512;
constexpr Index TILE_ROWS = LANES == 16 ? 12 : 6, TILE_COLUMNS = 2 * LANES;  // In registers.
constexpr Index TASK_ROWS = 96, TASK_COLUMNS = 256;                          // In a core's own cache.
constexpr Index PASS_SIZE = 2304, PASS_STRETCHES = 2;                        // In the shared cache.
constexpr Index PACKED_AT_ONCE = 192, TASKS_A_THREAD = 8;

// A word holds two terms, which are LANES apart. To each of `sums` this adds the matmuls of both.
INLINE void multiply_pairs(Words& first, Words& second, Words left, Words right, Words next) {
#if LANES == 16 && !defined(__AVX512BW__)  // Only for tests of the wide layout on a narrow CPU.
    typedef int32_t Signed __attribute__((vector_size(4 * LANES)));
    auto low = [](Words x) { return (Signed)(x << 16) >> 16; };
    auto high = [](Words x) { return (Signed)x >> 16; };
    first += (Words)(low(left) * low(right) + high(left) * high(right));
    second += (Words)(low(left) * low(next) + high(left) * high(next));
#elif defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(first) : "v"(left), "v"(right));
    asm("vpdpwssd %2, %1, %0" : "+v"(second) : "v"(left), "v"(next));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(first) : "x"(left), "x"(right));
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(second) : "x"(left), "x"(next));
#else  // In one statement, or the compiler reorders them and runs out of registers.
    Words terms;
    asm("vpmaddwd %4, %3, %2\n vpmaddwd %5, %3, %3\n vpaddd %2, %0, %0\n vpaddd %3, %1, %1"
        : "+v"(first), "+v"(second), "=&v"(terms), "+v"(left)
        : "v"(right), "v"(next));
#endif
}

INLINE Words paired(Floats low, Floats high, Floats factor) {
    return ((Words)(low * factor + ROUNDER) & 0xffff) | (Words)(high * factor + ROUNDER) << 16;
}

// The value of one integer step. The floor covers squares that were too small for fp32.
INLINE float unit(float squares) { return __builtin_sqrtf(squares + 1e-30f) * (1 / LENGTH); }

// A panel is one stretch of WIDTH rows: their units, and then `pairs` lines with a word of each row.
template <Index WIDTH>
struct Panels {
    uint32_t* data;
    Index pairs;

    static Index size(Index rows, Index pairs) { return rounded_up(rounded_up(rows, WIDTH) * (pairs + 1), 16); }
    float* units(Index row) const { return (float*)data + row / WIDTH * WIDTH * (pairs + 1) + row % WIDTH; }
    uint32_t* words(Index row) const { return (uint32_t*)units(row) + WIDTH; }

    // Rows from `first` on get `part`, which has up to PACKED_AT_ONCE rows and a stretch as its columns.
    void pack(Index first, const Matrix& part) const {
        part.column_step == 1 ? pack_along(first, part) : pack_across(first, part);
    }

    void pack_along(Index first, const Matrix& part) const {
        for (Index start = 0; start < part.rows; start += WIDTH) {
            alignas(64) uint32_t lines[WIDTH][STRETCH / 2];
            for (Index row = 0; row < WIDTH; row++) {
                const float* x = part.at(smaller(start + row, part.rows - 1));
                const float* ahead = x + 2 * part.row_step;
                float step = *units(first + start + row) = unit(dot(x, x, part.columns));
                for (Index k = 0; k < 2 * pairs; k += 2 * LANES) {
                    __builtin_prefetch(ahead + k);
                    Floats low = load(x + k, part.columns - k), high = load(x + k + LANES, part.columns - k - LANES);
                    store(lines[row] + k / 2, paired(low, high, filled(1 / step)));
                }
            }
            uint32_t* to = words(first + start);
            for (Index pair = 0; pair < pairs; pair++)
                UNROLLED for (Index row = 0; row < WIDTH; row++) *to++ = lines[row][pair];
        }
    }

    void pack_across(Index first, const Matrix& part) const {
        alignas(64) static const float zeros[PACKED_AT_ONCE] = {};
        alignas(64) float factors[PACKED_AT_ONCE] = {};
        alignas(64) uint32_t lines[LANES][PACKED_AT_ONCE] = {};
        const Index rows = part.rows, panel = WIDTH * (pairs + 1);
        auto term = [&](Index k) { return k < part.columns ? part.at(0, k) : zeros; };
        for (Index k = 0; k < part.columns; k += 2) {
            const float *a = term(k), *b = term(k + 1);
            const Index ahead = 8 * part.column_step;
            by_vector(rows, EACH_VECTOR(i, n) {
                __builtin_prefetch((i & LANES ? a : b) + ahead + i);
                Floats x = load(a + i, n), y = load(b + i, n);
                store(factors + i, load(factors + i) + x * x + y * y);
            });
        }
        for (Index row = 0; row < rounded_up(rows, WIDTH); row++)
            factors[row] = 1 / (*units(first + row) = unit(factors[row]));
        for (Index pair = 0; pair < pairs; pair += LANES) {
            for (Index line = 0; line < LANES; line++) {
                const float *low = term(2 * pair + line), *high = term(2 * pair + line + LANES);
                by_vector(rows, EACH_VECTOR(i, n) {
                    store(lines[line] + i, paired(load(low + i, n), load(high + i, n), load(factors + i)));
                });
            }
            uint32_t* to = words(first) + pair * WIDTH;
            for (Index row = 0; row < rows; row += WIDTH, to += panel)
                UNROLLED for (Index line = 0; line < LANES; line++)
                    memcpy(to + line * WIDTH, lines[line] + row, 4 * WIDTH);
        }
    }
};
typedef Panels<TILE_ROWS> Lefts;
typedef Panels<TILE_COLUMNS> Rights;

// out = beta * out + alpha * (a left panel times a right panel). With beta 0, `out` is not read.
__attribute__((noinline)) void tile(const float* left, const float* right, Index pairs, float* out, Index step,
                                    float alpha, float beta) {
    Words sums[TILE_ROWS][2] = {};
    UNROLLED for (Index row = 0; row < TILE_ROWS; row++) {
        __builtin_prefetch(out + row * step, 1);
        __builtin_prefetch(out + row * step + TILE_COLUMNS - 1, 1);
    }
    const uint32_t *a = (uint32_t*)left + TILE_ROWS, *b = (uint32_t*)right + TILE_COLUMNS;
    for (Index pair = 0; pair < pairs; pair += 4) {
        UNROLLED for (int again = 0; again < 4; again++, a += TILE_ROWS, b += TILE_COLUMNS) {
            Words first = load<Words>(b), second = load<Words>(b + LANES);
            UNROLLED for (Index row = 0; row < TILE_ROWS; row++)
                multiply_pairs(sums[row][0], sums[row][1], Words{} + a[row], first, second);
        }
    }
    typedef int32_t Signed __attribute__((vector_size(4 * LANES)));
    UNROLLED for (Index half = 0; half < 2; half++) {
        Floats units = load(right + half * LANES) * alpha;
        UNROLLED for (Index row = 0; row < TILE_ROWS; row++) {
            float* to = out + row * step + half * LANES;
            Floats value = __builtin_convertvector((Signed)sums[row][half], Floats) * left[row] * units;
            store(to, beta ? value + beta * load(to) : value);
        }
    }
}

// TASK_ROWS rows of `out` from `top` on, in the columns from `start` to `end`. The panels' rows are out's.
void task(Lefts lefts, Rights rights, const Matrix& out, Index top, Index start, Index end, float alpha, float beta) {
    for (Index column = start; column < smaller(end, out.columns); column += TILE_COLUMNS) {
        for (Index row = top; row < smaller(top + TASK_ROWS, out.rows); row += TILE_ROWS) {
            const float *left = lefts.units(row), *right = rights.units(column);
            Index rows = smaller(TILE_ROWS, out.rows - row), columns = smaller(TILE_COLUMNS, out.columns - column);
            if (rows == TILE_ROWS && columns == TILE_COLUMNS) {
                tile(left, right, lefts.pairs, out.at(row, column), out.row_step, alpha, beta);
                continue;
            }
            alignas(64) float edge[TILE_ROWS][TILE_COLUMNS];
            tile(left, right, lefts.pairs, edge[0], TILE_COLUMNS, alpha, 0);
            for (Index i = 0; i < rows; i++) {
                float* to = out.at(row + i, column);
                by_vector(columns, EACH_VECTOR(j, n) {
                    store(to + j, beta ? load(edge[i] + j) + beta * load(to + j, n) : load(edge[i] + j), n);
                });
            }
        }
    }
}

Matrix part_of(const Matrix& x, Index row, Index rows, Index column, Index columns) {
    return {x.at(row, column), smaller(rows, x.rows - row), smaller(columns, x.columns - column), x.row_step,
            x.column_step};
}

// The size of nearly equal pieces, none larger than `most`.
Index even_size(Index total, Index most, Index multiple) {
    return rounded_up(pieces(total, pieces(total, most)), multiple);
}

// Both operands have the terms of the sums as their columns. Each pass packs a part of both, and multiplies them.
void multiply(const Matrix& left, const Matrix& right, const Matrix& out, float alpha, float beta, int threads) {
    const Index stretch = even_size(left.columns, STRETCH, 2 * LANES), pairs = stretch / 2;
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
                        alignas(64) uint32_t own[TASK_ROWS * (STRETCH / 2 + 1)];
                        const Lefts panels{own, pairs};
                        panels.pack(0, part_of(left, row, TASK_ROWS, k + s * stretch, stretch));
                        const Matrix band = part_of(ours, row, TASK_ROWS, 0, width);
                        task(panels, rights(s), band, 0, 0, width, alpha, k || s ? 1 : beta);
                    }
                continue;
            }
#pragma omp for schedule(dynamic) collapse(2)
            for (Index row = 0; row < ours.rows; row += TASK_ROWS)
                for (Index column = 0; column < ours.columns; column += task_columns)
                    for (Index s = 0; s < stretches; s++)
                        task(lefts(s), rights(s), ours, row, column, column + task_columns, alpha, k || s ? 1 : beta);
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
