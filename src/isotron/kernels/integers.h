// Operands in 16-bit integers, and the tile of a matmul that multiplies them. x86 does twice as many of those
// multiplications in a cycle as in fp32.
//
// A sum is cut into stretches of at most STRETCH terms. Within a stretch, each row of the left matrix and each
// column of the right is scaled to the length LENGTH and rounded. By Cauchy-Schwarz their dot product then fits
// 32 bits, whatever the values. Stretches are added in fp32 and in order, so threads change no bit.
#pragma once
#include <initializer_list>

#include "vectors.h"

// Winograd's inner product (1968) trades half of the multiplications for additions, and gives the same integers:
// a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. AMD's cores before Zen 4 add in more pipes than they multiply.
#if !defined(WINOGRAD)
#if LANES == 8 && (defined(__znver1__) || defined(__znver2__) || defined(__znver3__)) && !defined(__AVXVNNI__)
#define WINOGRAD 1
#else
#define WINOGRAD 0
#endif
#endif

namespace {

typedef int32_t Signed __attribute__((vector_size(4 * LANES)));

constexpr float LENGTH = 32000, LARGEST = 16383;  // Two of the largest must add up within 16 bits, for Winograd.
constexpr Index STRETCH = 512;
constexpr Index TILE_ROWS = LANES == 16 ? 12 : WINOGRAD ? 4 : 6, TILE_COLUMNS = 2 * LANES;  // In registers.
constexpr Index PACKED_AT_ONCE = 96;

thread_local Scratch staging;

// A word holds two terms, which are LANES apart. To `sum` this adds the products of both.
INLINE void add_products(Words& sum, Words left, Words right) {
#if LANES == 16 && !defined(__AVX512BW__)  // Only for tests of the wide layout on a narrow CPU.
    auto low = [](Words x) { return (Signed)(x << 16) >> 16; };
    auto high = [](Words x) { return (Signed)x >> 16; };
    sum += (Words)(low(left) * low(right) + high(left) * high(right));
#elif defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#else  // In one statement, or the compiler reorders them and runs out of registers.
    Words terms;
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(terms) : "v"(left), "v"(right));
#endif
}

// The same for two right operands. Without VNNI, the second product takes the left one's register.
INLINE void add_products(Words& first, Words& second, Words left, Words right, Words next) {
#if LANES == 16 || defined(__AVXVNNI__) || defined(__AVX512VNNI__)
    add_products(first, left, right), add_products(second, left, next);
#else
    Words terms;
    asm("vpmaddwd %4, %3, %2\n vpmaddwd %5, %3, %3\n vpaddd %2, %0, %0\n vpaddd %3, %1, %1"
        : "+v"(first), "+v"(second), "=&v"(terms), "+v"(left)
        : "v"(right), "v"(next));
#endif
}

#if WINOGRAD
// Adds (a0 + b1)(a1 + b0) for both halves of two lines of a right panel. The last vector would be a register too many.
INLINE void add_crossed(Words& first, Words& second, Words a0, Words a1, const Words (&b)[3], const uint32_t* last) {
    Words x, y;
    asm volatile("vpaddw %8, %4, %2\n vpaddw %6, %5, %3\n vpaddw %9, %4, %4\n vpaddw %7, %5, %5\n"
                 "vpmaddwd %2, %3, %2\n vpmaddwd %4, %5, %4\n vpaddd %2, %0, %0\n vpaddd %4, %1, %1"
                 : "+x"(first), "+x"(second), "=&x"(x), "=&x"(y), "+&x"(a0), "+&x"(a1)
                 : "x"(b[0]), "x"(b[1]), "x"(b[2]), "m"(*(const Words*)last));
}
#endif

// Dithering spreads the threshold of rounding evenly over each 16 terms, so that many small terms keep their sum.
alignas(64) constexpr float DITHER[16] = {-15 / 32., 1 / 32., -7 / 32., 9 / 32.,  -11 / 32., 5 / 32., -3 / 32., 13 / 32.,
                                          -13 / 32., 3 / 32., -5 / 32., 11 / 32., -9 / 32.,  7 / 32., -1 / 32., 15 / 32.};

template <bool DITHERS = false>
INLINE Words paired(Floats low, Floats high, Floats factor) {
    low *= factor, high *= factor;
    if (DITHERS) low += load(DITHER), high += load(DITHER + LANES % 16);
    return ((Words)(low + ROUNDER) & 0xffff) | (Words)(high + ROUNDER) << 16;
}

// The squared length that is scaled to LENGTH, from the sum and the largest of the squares. The floor covers
// squares that were too small for fp32. A sum that is not finite stays so.
INLINE Floats reach(Floats sum, Floats peak) {
    const Floats needed = peak * (WINOGRAD ? LENGTH * LENGTH / (LARGEST * LARGEST) : 0);
    return (WINOGRAD ? needed > sum ? needed : sum : sum) + 1e-30f;
}

// Returns the value of one integer step in each of the rows, by lane. All are reduced together, which short rows need.
template <Index COUNT>
INLINE Floats units_of(const float* const* rows, Index length) {
    Floats sums[LANES] = {}, peaks[LANES] = {};
    UNROLLED for (Index first = 0; first < COUNT; first += 4)
        by_vector(length, EACH_VECTOR(i, n) {
            UNROLLED for (Index row = first; row < smaller(first + 4, COUNT); row++) {
                const Floats square = unfused(load(rows[row] + i, n) * load(rows[row] + i, n));
                sums[row] += square;
                if (WINOGRAD) peaks[row] = maximum(peaks[row], square);
            }
        });
    const Floats sum = by_lane(sums, [](Floats a, Floats b) { return a + b; });
    return root(reach(sum, WINOGRAD ? by_lane(peaks, [](Floats a, Floats b) { return maximum(a, b); }) : sum)) * (1 / LENGTH);
}

// A panel is one stretch of WIDTH rows: their units, their offsets for Winograd, and then `pairs` lines with a
// word of each row. A left panel that `pack_along` has filled has each LANES lines by row instead.
template <Index WIDTH>
struct Panels {
    static constexpr Index HEADER = 2 * WIDTH;
    uint32_t* data;
    Index pairs;

    static Index size(Index rows, Index pairs) { return rounded_up(rounded_up(rows, WIDTH) * (pairs + 2), 16); }
    float* units(Index row) const { return (float*)data + row / WIDTH * WIDTH * (pairs + 2) + row % WIDTH; }
    uint32_t* offsets(Index row) const { return (uint32_t*)units(row) + WIDTH; }
    uint32_t* words(Index row) const { return (uint32_t*)units(row) + HEADER; }

    // Rows from `first` on get `part`, which has up to PACKED_AT_ONCE rows and a stretch as its columns.
    // Only rows that lie along memory are dithered.
    void pack(Index first, const Matrix& part, bool dithers = false) const {
        if (part.column_step != 1) pack_across(first, part);
        else dithers ? pack_along<true>(first, part) : pack_along<false>(first, part);
    }

    template <bool DITHERS>
    void pack_along(Index first, const Matrix& part) const {
        const Index length = part.columns;
        for (Index start = 0; start < part.rows; start += WIDTH) {
            const float* rows[WIDTH];
            float factors[rounded_up(WIDTH, LANES)];
            UNROLLED for (Index row = 0; row < WIDTH; row++) rows[row] = part.at(smaller(start + row, part.rows - 1));
            UNROLLED for (Index row = 0; row < WIDTH; row += LANES) {
                const Floats unit = units_of<smaller(WIDTH, LANES)>(rows + row, length);
                store(units(first + start) + row, unit, WIDTH - row), store(factors + row, 1 / unit);
            }
            uint32_t* to = words(first + start);
            Words crossed[LANES] = {};
            auto block = [&](Index k, Index left) __attribute__((always_inline)) {
                Words lines[WIDTH];
                UNROLLED for (Index row = 0; row < WIDTH; row++) {
                    __builtin_prefetch(rows[row] + WIDTH * part.row_step + k);
                    const Floats low = load(rows[row] + k, left), high = load(rows[row] + k + LANES, left - LANES);
                    lines[row] = paired<DITHERS>(low, high, filled(factors[row]));
                    if (WIDTH == TILE_COLUMNS) continue;
                    store(to + row * LANES, lines[row]);
                    if (WINOGRAD) add_products(crossed[row], lines[row], (Words)((Doubles)lines[row] >> 32));
                }
                UNROLLED for (Index half = 0; WIDTH == TILE_COLUMNS && half < 2; half++) {
                    transpose(lines + half * LANES);
                    UNROLLED for (Index line = 0; line < LANES; line++)
                        store(to + line * WIDTH + half * LANES, lines[half * LANES + line]);
                }
                to += WIDTH * LANES;
            };
            Index k = 0;
            for (; k + 2 * LANES <= length; k += 2 * LANES) block(k, 2 * LANES);
            for (; k < 2 * pairs; k += 2 * LANES) block(k, length - k);
            if (WIDTH == TILE_COLUMNS) offset(first + start);
            else if (WINOGRAD) store(offsets(first + start), by_lane(crossed, [](Words a, Words b) { return a + b; }), WIDTH);
        }
    }

    // The first pass copies what it measures. Rows that lie a power of two apart would not stay in the cache.
    void pack_across(Index first, const Matrix& part) const {
        alignas(64) static const float zeros[PACKED_AT_ONCE] = {};
        alignas(64) float factors[PACKED_AT_ONCE] = {}, peaks[PACKED_AT_ONCE] = {};
        const Index rows = part.rows, filled_rows = rounded_up(rows, WIDTH);
        const Index vectors = pieces(filled_rows, LANES), column = LANES * (2 * pairs + 2);
        float* copy = staging.reserve(vectors * column);
        auto term = [&](Index k) { return k < part.columns ? part.at(0, k) : zeros; };
        for (Index k = 0; k < 2 * pairs; k += 4) {
            const float *a = term(k), *b = term(k + 1), *c = term(k + 2), *d = term(k + 3);
            const Index ahead = 8 * part.column_step;
            float* to = copy + k * LANES;
            auto measure = EACH_VECTOR(i, n) {
                if (LANES == 16 || !(i & LANES))
                    for (const float* x : {a, b, c, d}) __builtin_prefetch(x + ahead + i);
                Floats w = load(a + i, n), x = load(b + i, n), y = load(c + i, n), z = load(d + i, n);
                store(to, w), store(to + LANES, x), store(to + 2 * LANES, y), store(to + 3 * LANES, z), to += column;
                w *= w, x *= x, y *= y, z *= z;
                store(factors + i, load(factors + i) + (w + x) + (y + z));
                if (WINOGRAD) store(peaks + i, maximum(load(peaks + i), maximum(maximum(w, x), maximum(y, z))));
            };
            by_vector(rows, measure);
            if (rounded_up(rows, LANES) < filled_rows) measure(rounded_up(rows, LANES), 0);
        }
        constexpr Index PIECE = WIDTH % LANES == 0 ? LANES : WIDTH % 4 == 0 ? 4 : 2;  // No piece spans two panels.
        for (Index row = 0; row < filled_rows; row += LANES, copy += column) {
            uint32_t* places[LANES / PIECE];
            alignas(64) uint32_t spare[WIDTH * (STRETCH / 2 + 2)];
            UNROLLED for (Index i = 0; i < LANES / PIECE; i++)
                places[i] = row + i * PIECE < filled_rows ? words(first + row + i * PIECE) : spare + HEADER;
            auto put = [&](Index at, Words line) __attribute__((always_inline)) {
                UNROLLED for (Index i = 0; i < LANES / PIECE; i++) memcpy(places[i] + at, (uint32_t*)&line + i * PIECE, 4 * PIECE);
            };
            const Floats unit = root(reach(load(factors + row), load(peaks + row))) * (1 / LENGTH), factor = 1 / unit;
            put(-HEADER, (Words)unit);
            Words crossed = {};
            for (Index pair = 0; pair < pairs; pair += LANES)
                UNROLLED for (Index line = 0; line < LANES; line += 2) {
                    const float* x = copy + (2 * pair + line) * LANES;
                    const Words even = paired(load(x), load(x + LANES * LANES), factor);
                    const Words odd = paired(load(x + LANES), load(x + LANES * LANES + LANES), factor);
                    put((pair + line) * WIDTH, even), put((pair + line + 1) * WIDTH, odd);
                    if (WINOGRAD) add_products(crossed, even, odd);
                }
            put(-WIDTH, crossed);
        }
    }

    // Sums the products of each two lines of a right panel.
    void offset(Index row) const {
        for (Index start = 0; WINOGRAD && start < WIDTH; start += LANES) {
            const uint32_t* line = words(row) + start;
            Words sum = {};
            for (Index pair = 0; pair < pairs; pair += 2, line += 2 * WIDTH)
                add_products(sum, load<Words>(line), load<Words>(line + WIDTH));
            store(offsets(row) + start, sum);
        }
    }
};
typedef Panels<TILE_ROWS> Lefts;
typedef Panels<TILE_COLUMNS> Rights;

// out = beta * out + alpha * (ROWS rows of a left panel times a right panel). With beta 0, `out` is not read.
// A tile that STREAMS prefetches from `coming` on as it goes, `pace` bytes for each two lines.
template <Index ROWS, bool BY_ROW, bool STREAMS = false>
__attribute__((noinline)) void tile(const float* left, const float* right, Index pairs, float* out, Index step,
                                    float alpha, float beta, const char* coming, Index pace) {
    constexpr Index NEXT_ROW = BY_ROW ? LANES : 1, NEXT_LINE = BY_ROW ? 1 : TILE_ROWS;
    constexpr bool CROSSES = WINOGRAD && ROWS > 2;
    Words sums[ROWS][2] = {};
    const uint32_t *a = (uint32_t*)left + Lefts::HEADER, *b = (uint32_t*)right + Rights::HEADER;
    UNROLLED for (Index row = 0; row < ROWS; row++) {
        __builtin_prefetch(out + row * step, 1);
        if (LANES == 16) __builtin_prefetch(out + row * step + TILE_COLUMNS - 1, 1);
        UNROLLED for (Index half = 0; CROSSES && half < 2; half++)
            sums[row][half] = -load<Words>(b - TILE_COLUMNS + half * LANES) - a[row - TILE_ROWS];
    }
    for (const uint32_t* end = a + pairs * TILE_ROWS; a < end; a += LANES * TILE_ROWS, b += LANES * TILE_COLUMNS) {
        UNROLLED for (Index line = 0; line < LANES; line += 1 + CROSSES) {
            const uint32_t *x = a + line * NEXT_LINE, *y = b + line * TILE_COLUMNS;
            if (STREAMS && line % 2 == 0) {
                __builtin_prefetch(coming);
                if (LANES == 16 || ROWS < 3) __builtin_prefetch(coming + 64);
                coming += pace;
            }
            const Words first = load<Words>(y), second = load<Words>(y + LANES);
#if WINOGRAD
            if (CROSSES) {
                const Words held[] = {first, second, load<Words>(y + TILE_COLUMNS)};
                UNROLLED for (Index row = 0; row < ROWS; row++) {
                    const Words a0 = Words{} + x[row * NEXT_ROW], a1 = Words{} + x[row * NEXT_ROW + NEXT_LINE];
                    add_crossed(sums[row][0], sums[row][1], a0, a1, held, y + TILE_COLUMNS + LANES);
                }
                continue;
            }
#endif
            UNROLLED for (Index row = 0; row < ROWS; row++)
                add_products(sums[row][0], sums[row][1], Words{} + x[row * NEXT_ROW], first, second);
        }
    }
    UNROLLED for (Index half = 0; half < 2; half++) {
        Floats units = load(right + half * LANES) * alpha;
        UNROLLED for (Index row = 0; row < ROWS; row++) {
            float* to = out + row * step + half * LANES;
            Floats value = unfused(__builtin_convertvector((Signed)sums[row][half], Floats) * left[row] * units);
            store(to, beta ? value + beta * load(to) : value);
        }
    }
}

// Runs `whole(out, step, beta)`, which writes a whole tile, for one that has only so many rows and columns.
template <class Tile>
INLINE void cut_tile(float* out, Index step, Index rows, Index columns, float beta, Tile whole) {
    alignas(64) float edge[TILE_ROWS][TILE_COLUMNS] = {};
    for (Index row = 0; beta && row < rows; row++) memcpy(edge[row], out + row * step, 4 * columns);
    whole(edge[0], TILE_COLUMNS, beta);
    for (Index row = 0; row < rows; row++) memcpy(out + row * step, edge[row], 4 * columns);
}

INLINE Matrix part_of(const Matrix& x, Index row, Index rows, Index column, Index columns) {
    return {x.at(row, column), smaller(rows, x.rows - row), smaller(columns, x.columns - column), x.row_step,
            x.column_step};
}

// The size of nearly equal pieces, none larger than `most`.
INLINE Index even_size(Index total, Index most, Index multiple) {
    return rounded_up(pieces(total, pieces(total, most)), multiple);
}

}  // namespace
