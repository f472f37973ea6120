// Expands a frozen matrix from 4-bit or 8-bit codes. `quantized.py` describes the formats.
#include "vectors.h"

// `out` has a row for each scale. With a `table` of 256 pairs of values, each byte is two codes.
extern "C" void dequantize(int threads, const uint8_t* codes, const Matrix& scales, const Matrix& table, const Matrix& out) {
    constexpr Index PIECE = 1024;
    const Index group = out.columns, total = out.rows * group;
    const Matrix flat{out.data, 1, total, total, 1, out.is_bf16};
#pragma omp parallel for num_threads(threads) schedule(static)
    for (Index start = 0; start < total; start += PIECE) {
        alignas(64) float room[PIECE];
        const Index length = smaller(PIECE, total - start);
        if (table.data) {
            const uint8_t* from = codes + start / 2;
            for (Index i = 0; i < pieces(length, 2); i++) memcpy(room + 2 * i, (float*)table.data + 2 * from[i], 8);
        } else {
            const int8_t* from = (const int8_t*)codes + start;
            by_vector(length, EACH_VECTOR(i, n) {
                typedef int8_t Bytes __attribute__((vector_size(LANES)));
                typedef int32_t Signed __attribute__((vector_size(4 * LANES)));
                Signed wide = __builtin_convertvector(load<Bytes>(from + i, n), Signed);
                store(room + i, __builtin_convertvector(wide, Floats));
            });
        }
        float* to = flat.place(0, start, room);
        for (Index at = 0, row = start / group; at < length; row++) {
            const Index count = smaller(length, (row + 1) * group - start) - at;
            const float scale = *scales.at(row);
            by_vector(count, EACH_VECTOR(i, n) { store(to + at + i, load(room + at + i, n) * scale, n); });
            at += count;
        }
        flat.write(0, start, length, to);
    }
}
