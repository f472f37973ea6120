// Generation: packing weights, multiplying by them, and whole transformer blocks for one new token of each text.
#include "packed.h"
#include "rows.h"

namespace {

void pack_bytes(const Matrix& part, float* units) {
    int8_t* codes = (int8_t*)(units + TILE_COLUMNS);
    for (Index row = 0; row < TILE_COLUMNS; row++) {
        const Index length = row < part.rows ? part.columns : 0;
        const float* x = part.at(smaller(row, part.rows - 1));
        Floats peak = {}, lost = {};  // A maximum would pass over a NaN.
        by_vector(length, EACH_VECTOR(i, n) {
            peak = maximum(peak, maximum(load(x + i, n), -load(x + i, n))), lost += load(x + i, n) * 0;
        });
        const Floats factor = filled(1 / (units[row] = highest(peak) / 127 + total(lost) + 1e-30f));
        for (Index k = 0; k < GROUP; k += 2 * LANES) {
            const Words words = paired(load(x + k, length - k), load(x + k + LANES, length - k - LANES), factor);
            UNROLLED for (Index lane = 0; lane < LANES; lane++) {
                const uint16_t both = (words[lane] & 0xff) | (words[lane] >> 8 & 0xff00);
                memcpy(codes + 2 * ((k / 2 + lane) * TILE_COLUMNS + row), &both, 2);
            }
        }
    }
}

// A missing norm has no weight. `packed.py` has the same fields, here and in `Block`.
struct Norm {
    const float *weight, *bias;
    Index is_centred;
    double eps;

    void apply(const float* x, float* y, Index size) const { normalise(x, y, size, weight, bias, is_centred, eps); }
};

struct Block {
    Packed qkv, output, up, down;  // With a gate, `up` has its outputs first.
    Norm before_attention, after_attention, before_mlp, after_mlp, of_queries, of_keys;
    Index heads, key_heads, size, activation;
    double score_scale, multiplier;
};

// One block's tensors for a new token, all contiguous. The angles have one row, or one for each text.
// Keys and values lie as (texts, KV heads, capacity, size), and `length` counts the new token.
struct Step {
    const Block* block;
    float *cos, *sin, *keys, *values;
    const int64_t* first_keys;
    Index angle_rows, angles, capacity, length;
};

void attend(const float* query, const float* keys, const float* values, Index count, Index size, float scale, float* out) {
    float *scores = staging.reserve(count + LANES), top = -INFINITE;
    for (Index key = 0; key < count; key++) {
        by_vector(size, EACH_VECTOR(i, ) { __builtin_prefetch(values + key * size + i); });
        scores[key] = dot(query, keys + key * size, size) * scale;
        top = scores[key] > top ? scores[key] : top;
    }
    store(scores + count, filled(-INFINITE));
    Floats sums = {};
    for (Index key = 0; key < count; key += LANES) {
        store(scores + key, exponential(load(scores + key) - top));
        sums += load(scores + key);
    }
    const float share = 1 / total(sums);
    Index start = 0;
    for (; start + 4 * LANES <= size; start += 4 * LANES) {
        Floats mixed[4] = {};
        for (Index key = 0; key < count; key++)
            UNROLLED for (Index i = 0; i < 4; i++) mixed[i] += scores[key] * load(values + key * size + start + i * LANES);
        UNROLLED for (Index i = 0; i < 4; i++) store(out + start + i * LANES, mixed[i] * share);
    }
    by_vector(size - start, EACH_VECTOR(i, n) {
        Floats mixed = {};
        for (Index key = 0; key < count; key++) mixed += scores[key] * load(values + key * size + start + i, n);
        store(out + start + i, mixed * share, n);
    });
}

}  // namespace

extern "C" Index packed_words(int, const Packed& weight) {
    return pieces(weight.outputs, TILE_COLUMNS) * weight.panel_words();
}

// Each row of `matrix` is one output's weights.
extern "C" void pack(int threads, const Matrix& matrix, const Packed& weight) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (Index row = 0; row < weight.outputs; row += TILE_COLUMNS) {
        NoSubnormals fast;
        uint32_t* start = weight.panel(row / TILE_COLUMNS, 0);
        for (Index k = 0; weight.is_int8 && k < weight.inputs; k += GROUP)
            pack_bytes(part_of(matrix, row, TILE_COLUMNS, k, GROUP), (float*)start + k / GROUP * GROUP_WORDS);
        for (Index s = 0; !weight.is_int8 && s < weight.stretches(); s++)
            Rights{weight.panel(row / TILE_COLUMNS, s), weight.pairs(s)}.pack(
                0, part_of(matrix, row, TILE_COLUMNS, s * weight.stretch(), weight.stretch()));
    }
}

extern "C" void packed_matmul(int threads, const Matrix& x, const Packed& weight, const Matrix& out, Index adds) {
    float* room = scratch.reserve(BAND_FLOATS);
#pragma omp parallel num_threads(threads)
    {
        NoSubnormals fast;
        multiply_packed(x, weight, out, adds, room);
    }
}

// Adds a block's two branches to the residual stream `x`, which has a row for each text.
static void decode_block(int threads, const Matrix& x, const Step& step) {
    const Block& block = *step.block;
    const Index texts = x.rows, width = block.qkv.inputs, size = block.size, inner = block.down.inputs;
    const Matrix cos{step.cos, step.angle_rows, step.angles, step.angles, 1}, sin{step.sin, cos.rows, cos.columns, cos.columns, 1};
    const Index narrow = larger(width, block.heads * size), wide = larger(block.qkv.outputs, block.up.outputs);
    float* room = scratch.reserve(BAND_FLOATS + texts * (narrow + wide + width));
    auto matrix = [&](Index place, Index columns) { return Matrix{room + BAND_FLOATS + texts * place, texts, columns, columns, 1}; };
    const Matrix normed = matrix(0, width), mixed = matrix(0, block.heads * size), branch = matrix(narrow + wide, width);
    const Matrix qkv = matrix(narrow, block.qkv.outputs), up = matrix(narrow, block.up.outputs);
    auto cached = [&](float* all, Index text, Index head, Index place) {
        return all + ((text * block.key_heads + head) * step.capacity + place) * size;
    };
    auto add_branch = [&](const Norm& norm, Index text) {
        if (norm.weight) norm.apply(branch.at(text), branch.at(text), width);
        by_vector(width, EACH_VECTOR(i, n) {
            store(x.at(text, i), load(x.at(text, i), n) + (float)block.multiplier * load(branch.at(text, i), n), n);
        });
    };
#pragma omp parallel num_threads(threads)
    {
        NoSubnormals fast;
#pragma omp for schedule(static)
        for (Index text = 0; text < texts; text++) block.before_attention.apply(x.at(text), normed.at(text), width);
        multiply_packed(normed, block.qkv, qkv, false, room);
#pragma omp for schedule(static) collapse(2)
        for (Index text = 0; text < texts; text++)
            for (Index head = 0; head < block.heads + block.key_heads; head++) {
                float* own = qkv.at(text, head * size);
                const Norm& norm = head < block.heads ? block.of_queries : block.of_keys;
                if (norm.weight) norm.apply(own, own, size);
                if (cos.data) turn(own, own, cos.at(text % cos.rows), sin.at(text % cos.rows), cos.columns, size, 1);
                if (head < block.heads) continue;
                memcpy(cached(step.keys, text, head - block.heads, step.length - 1), own, 4 * size);
                memcpy(cached(step.values, text, head - block.heads, step.length - 1), own + block.key_heads * size, 4 * size);
            }
#pragma omp for schedule(static) collapse(2)
        for (Index text = 0; text < texts; text++)
            for (Index head = 0; head < block.heads; head++) {
                const Index first = step.first_keys ? larger(0, smaller(step.first_keys[text], step.length - 1)) : 0;
                const Index key_head = head / (block.heads / block.key_heads);
                attend(qkv.at(text, head * size), cached(step.keys, text, key_head, first),
                       cached(step.values, text, key_head, first), step.length - first, size, block.score_scale,
                       mixed.at(text, head * size));
            }
        multiply_packed(mixed, block.output, branch, false, room);
#pragma omp for schedule(static)
        for (Index text = 0; text < texts; text++) {
            add_branch(block.after_attention, text);
            block.before_mlp.apply(x.at(text), normed.at(text), width);
        }
        multiply_packed(normed, block.up, up, false, room);
#pragma omp for schedule(static)
        for (Index text = 0; text < texts; text++)
            by_kind(block.activation, 0, [&](auto unit) {
                activate(unit, up.at(text), up.columns > inner ? up.at(text, inner) : nullptr, up.at(text), inner);
            });
        multiply_packed(part_of(up, 0, texts, 0, inner), block.down, branch, false, room);
#pragma omp for schedule(static) nowait
        for (Index text = 0; text < texts; text++) add_branch(block.after_mlp, text);
    }
}

extern "C" void decode(int threads, const Matrix& x, const Step* steps, Index count) {
    for (Index i = 0; i < count; i++) decode_block(threads, x, steps[i]);
}
