// A weight matrix that is rounded and laid out once for many matmuls, in 16-bit or in 8-bit integers.
//
// Each TILE_COLUMNS outputs have all their inputs together, so that a matmul reads the matrix from start to end.
// In 16 bits those are the right panels of `integers.h`. In 8 bits each GROUP inputs have their own units, and
// the left operand still has 16 bits. A row's result depends neither on the other rows nor on the threads.
#pragma once
#include "integers.h"

namespace {

constexpr Index GROUP = 64, GROUP_WORDS = TILE_COLUMNS * (1 + GROUP / 4);
constexpr Index BAND_ROWS = 96, BAND_STRETCHES = 3;  // So much of the left operand stays in a core's own cache.
constexpr Index PANELS_A_TASK = 4, AHEAD = 2048;

// `packed.py` has the same fields.
struct Packed {
    uint32_t* data;
    const float* bias;
    Index outputs, inputs, is_int8;

    Index stretch() const { return even_size(inputs, STRETCH, GROUP); }
    Index stretches() const { return pieces(inputs, stretch()); }
    Index pairs(Index s) const { return rounded_up(smaller(stretch(), inputs - s * stretch()), GROUP) / 2; }
    Index words(Index pairs) const { return is_int8 ? 2 * pairs / GROUP * GROUP_WORDS : TILE_COLUMNS * (pairs + 2); }
    Index panel_words() const { return (stretches() - 1) * words(stretch() / 2) + words(pairs(stretches() - 1)); }
    uint32_t* panel(Index number, Index s) const { return data + number * panel_words() + s * words(stretch() / 2); }
};

// The left operands of a band need so many floats.
constexpr Index BAND_FLOATS = BAND_STRETCHES * (BAND_ROWS * (STRETCH / 2 + 2) + 16);

INLINE Words widened(const int8_t* codes) {
    Words words;
#if LANES == 16 && !defined(__AVX512BW__)
    for (int lane = 0; lane < LANES; lane++) words[lane] = (uint16_t)codes[2 * lane] | (uint32_t)codes[2 * lane + 1] << 16;
#else
    asm("vpmovsxbw %1, %0" : "=v"(words) : "m"(*(const Halves*)codes));
#endif
    return words;
}

// This is `tile` for a right operand in 8 bits.
template <Index ROWS>
__attribute__((noinline)) void tile_of_bytes(const float* left, const float* right, Index pairs, float* out, Index step,
                                             float, float beta, const char* coming, Index pace) {
    Floats totals[ROWS][2] = {};
    const uint32_t* a = (uint32_t*)left + Lefts::HEADER;
    for (Index pair = 0; pair < pairs; pair += GROUP / 2, right += GROUP_WORDS) {
        Words sums[ROWS][2] = {};
        const int8_t* b = (const int8_t*)(right + TILE_COLUMNS);
        for (Index block = 0; block < GROUP / 2; block += LANES, a += LANES * TILE_ROWS)
            UNROLLED for (Index line = 0; line < LANES; line++, b += 2 * TILE_COLUMNS) {
                if (line % 2 == 0) __builtin_prefetch(coming), coming += pace;
                const Words first = widened(b), second = widened(b + 2 * LANES);
                UNROLLED for (Index row = 0; row < ROWS; row++)
                    add_products(sums[row][0], sums[row][1], Words{} + a[row * LANES + line], first, second);
            }
        UNROLLED for (Index row = 0; row < ROWS; row++)
            UNROLLED for (Index half = 0; half < 2; half++)
                totals[row][half] += __builtin_convertvector((Signed)sums[row][half], Floats) * load(right + half * LANES);
    }
    UNROLLED for (Index row = 0; row < ROWS; row++)
        UNROLLED for (Index half = 0; half < 2; half++) {
            float* to = out + row * step + half * LANES;
            store(to, unfused(totals[row][half] * left[row]) + (beta ? load(to) : Floats{}));
        }
}

typedef void (*Tile)(const float*, const float*, Index, float*, Index, float, float, const char*, Index);

// Returns the smallest tile that has so many rows.
INLINE Tile tile_for(Index rows, bool is_int8) {
    if (rows == 1) return is_int8 ? tile_of_bytes<1> : tile<1, true, true>;
    if (rows == 2) return is_int8 ? tile_of_bytes<2> : tile<2, true, true>;
    if (rows <= 4) return is_int8 ? tile_of_bytes<4> : tile<4, true, true>;
    return is_int8 ? tile_of_bytes<TILE_ROWS> : tile<TILE_ROWS, true, true>;
}

// One panel of outputs, for the stretches from `first` on that `lefts` has packed.
INLINE void packed_panel(const Packed& weight, Index number, const uint32_t* lefts, Index left_size, Index first,
                         Index count, const Matrix& out, bool adds) {
    const Index column = number * TILE_COLUMNS, columns = smaller(TILE_COLUMNS, out.columns - column);
    const Index tiles = pieces(out.rows, TILE_ROWS);
    for (Index row = 0; weight.bias && !first && row < out.rows; row++)
        by_vector(columns, EACH_VECTOR(i, n) {
            float* to = out.at(row, column + i);
            store(to, adds ? load(to, n) + load(weight.bias + column + i, n) : load(weight.bias + column + i, n), n);
        });
    const float* right = (const float*)weight.panel(number, first);
    for (Index s = 0; s < count; s++) {
        const Index pairs = weight.pairs(first + s), pace = TILE_COLUMNS * (weight.is_int8 ? 4 : 8) / tiles + (tiles > 1);
        const float beta = adds || weight.bias || first + s;
        // Several tiles share the prefetching of what follows their weights. A single one stays a little ahead.
        const char* coming = (const char*)right + (tiles > 1 ? 4 * weight.words(pairs) : AHEAD);
        const float* left = (const float*)lefts + s * left_size;
        for (Index row = 0; row < out.rows; row += TILE_ROWS, left += TILE_ROWS * (pairs + 2)) {
            const Index rows = smaller(TILE_ROWS, out.rows - row);
            const Tile multiply = tile_for(rows, weight.is_int8);
            auto whole = [&](float* to, Index step, float kept) { multiply(left, right, pairs, to, step, 1, kept, coming, pace); };
            if ((rows <= 2 || rows == 4 || rows == TILE_ROWS) && columns == TILE_COLUMNS)
                whole(out.at(row, column), out.row_step, beta);
            else
                cut_tile(out.at(row, column), out.row_step, rows, columns, beta, whole);
            coming += pace * pairs / 2;
        }
        right += weight.words(pairs);
    }
}

// out (+)= x times the transposed weight, plus its bias. All threads of a team call it, with one `room`.
void multiply_packed(const Matrix& x, const Packed& weight, const Matrix& out, bool adds, float* room) {
    const Index stretch = weight.stretch(), stretches = weight.stretches(), panels = pieces(weight.outputs, TILE_COLUMNS);
    const Index height = even_size(x.rows, BAND_ROWS, TILE_ROWS), left_size = Lefts::size(height, stretch / 2);
    const Index depth = BAND_FLOATS / left_size;
    for (Index first = 0; first < stretches; first += depth)
        for (Index top = 0; top < x.rows; top += height) {
            const Matrix band = part_of(out, top, height, 0, out.columns);
            const Index count = smaller(depth, stretches - first);
#pragma omp for schedule(static) collapse(2)
            for (Index s = 0; s < count; s++)
                for (Index row = 0; row < band.rows; row += TILE_ROWS)
                    Lefts{(uint32_t*)room + s * left_size, weight.pairs(first + s)}.pack_along<false>(
                        row, part_of(x, top + row, smaller(TILE_ROWS, band.rows - row), (first + s) * stretch, stretch));
#pragma omp for schedule(guided, PANELS_A_TASK)
            for (Index number = 0; number < panels; number++)
                packed_panel(weight, number, (uint32_t*)room, left_size, first, count, band, adds);
        }
}

}  // namespace
