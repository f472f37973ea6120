// The norms, rotations and activations of one row, which training's kernels and generation's share.
#pragma once
#include "vectors.h"

namespace {

INLINE float inverse_rms(const float* x, Index size, float eps) {
    return 1 / __builtin_sqrtf(dot(x, x, size) / size + eps);
}

// Turns the pairs (i, i + half) forwards or, with a sign of -1, back. The rest of the `size` features stay.
INLINE void turn(const float* x, float* y, const float* cos, const float* sin, Index half, Index size, float sign) {
    if (x != y && 2 * half < size) memcpy(y + 2 * half, x + 2 * half, 4 * (size - 2 * half));
    by_vector(half, EACH_VECTOR(i, n) {
        Floats a = load(x + i, n), b = load(x + half + i, n), c = load(cos + i, n), s = load(sin + i, n) * sign;
        store(y + i, a * c - b * s, n);
        store(y + half + i, b * c + a * s, n);
    });
}

// Each activation is g * gate(g), and a gated one multiplies that by other(u). `rows.py` numbers the kinds.
struct SwiGLU {
    Floats clamped(Floats g) const { return g; }
    Floats gate(Floats g) const { return sigmoid(g); }
    Floats other(Floats u) const { return u; }
    // The derivative of g * gate(g), given that gate as `open`.
    Floats slope(Floats g, Floats open) const { return open * (1 + g * (1 - open)); }
    Floats through_other(Floats grad, Floats) const { return grad; }
};

// GELU's tanh approximation, since 1 + tanh(x) is 2 * sigmoid(2 * x).
struct GeGLU : SwiGLU {
    static constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;
    Floats gate(Floats g) const { return sigmoid(g * (LINEAR + CUBIC * g * g)); }
    Floats slope(Floats g, Floats open) const { return open * (1 + g * (1 - open) * (LINEAR + 3 * CUBIC * g * g)); }
};

// GELU itself. The normal distribution's tail is 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
struct ExactGeGLU : SwiGLU {
    Floats density(Floats g) const { return 0.3989422804f * exponential(-0.5f * g * g); }
    Floats gate(Floats g) const {
        const Floats t = 1 / (1 + 0.2316419f * maximum(g, -g));
        const Floats tail =
            density(g) * t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
        return g > 0 ? 1 - tail : tail;
    }
    Floats slope(Floats g, Floats open) const { return open + g * density(g); }
};

struct ClampedSwiGLU {
    float limit;
    Floats clamped(Floats g) const { return g > limit ? filled(limit) : g; }
    Floats gate(Floats g) const { return sigmoid(1.702f * g); }
    Floats other(Floats u) const { return (u < -limit ? filled(-limit) : clamped(u)) + 1; }
    Floats slope(Floats g, Floats open) const { return g > limit ? Floats{} : open * (1 + 1.702f * g * (1 - open)); }
    Floats through_other(Floats grad, Floats u) const { return u < -limit || u > limit ? Floats{} : grad; }
};

template <class Visit>
void by_kind(Index kind, double limit, Visit visit) {
    if (kind == 0) visit(SwiGLU{});
    if (kind == 1) visit(GeGLU{});
    if (kind == 2) visit(ClampedSwiGLU{(float)limit});
    if (kind == 3) visit(ExactGeGLU{});
}

// y = activation(gates) * ups, or the activation alone if `ups` is null.
template <class Unit>
INLINE void activate(Unit unit, const float* gates, const float* ups, float* y, Index width) {
    by_vector(width, EACH_VECTOR(i, n) {
        Floats g = unit.clamped(load(gates + i, n)), open = g * unit.gate(g);
        store(y + i, ups ? open * unit.other(load(ups + i, n)) : open, n);
    });
}

INLINE float mean_of(const float* x, Index size) {
    Floats sums = {};
    by_vector(size, EACH_VECTOR(i, n) { sums += load(x + i, n); });
    return total(sums) / size;
}

INLINE void subtract(const float* x, float* y, Index size, float value) {
    by_vector(size, EACH_VECTOR(i, n) { store(y + i, load(x + i, n) - value, n); });
}

// RMSNorm, or LayerNorm if `is_centred`. The bias may be null, and `y` may be `x`.
INLINE void normalise(const float* x, float* y, Index size, const float* weight, const float* bias, bool is_centred,
                      float eps) {
    if (is_centred) subtract(x, y, size, mean_of(x, size)), x = y;
    const float scale = inverse_rms(x, size, eps);
    by_vector(size, EACH_VECTOR(i, n) {
        Floats value = load(x + i, n) * scale * load(weight + i, n);
        store(y + i, bias ? value + load(bias + i, n) : value, n);
    });
}

}  // namespace
