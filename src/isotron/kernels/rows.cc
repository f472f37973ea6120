// What works on a row at a time: RMSNorm, rotary positions, gated activations and the softmax of the loss.
// Each makes one pass over memory, and computes in fp32.
#include "vectors.h"

namespace {

Index rows_worth_a_thread(const Matrix& x) { return pieces(8192, x.columns); }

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

// Each gated activation is g * sigmoid(inner(g)) * other(u). `rows.py` numbers the kinds.
struct SwiGLU {
    Floats clamped(Floats g) const { return g; }
    Floats inner(Floats g) const { return g; }
    Floats other(Floats u) const { return u; }
    // The derivative of g * sigmoid(inner(g)), divided by that sigmoid, which is `open`.
    Floats slope(Floats g, Floats open) const { return 1 + g * (1 - open); }
    Floats through_other(Floats grad, Floats) const { return grad; }
};

// GELU's tanh approximation, since 1 + tanh(x) is 2 * sigmoid(2 * x).
struct GeGLU : SwiGLU {
    static constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;
    Floats inner(Floats g) const { return g * (LINEAR + CUBIC * g * g); }
    Floats slope(Floats g, Floats open) const { return 1 + g * (1 - open) * (LINEAR + 3 * CUBIC * g * g); }
};

struct ClampedSwiGLU {
    float limit;
    Floats clamped(Floats g) const { return g > limit ? filled(limit) : g; }
    Floats inner(Floats g) const { return 1.702f * g; }
    Floats other(Floats u) const { return (u < -limit ? filled(-limit) : clamped(u)) + 1; }
    Floats slope(Floats g, Floats open) const { return g > limit ? Floats{} : 1 + inner(g) * (1 - open); }
    Floats through_other(Floats grad, Floats u) const { return u < -limit || u > limit ? Floats{} : grad; }
};

template <class Visit>
void by_kind(Index kind, double limit, Visit visit) {
    kind == 0 ? visit(SwiGLU{}) : kind == 1 ? visit(GeGLU{}) : visit(ClampedSwiGLU{(float)limit});
}

}  // namespace

// A row holds heads of `size`. Each is normalised if there is a gain, and then turned if there are angles,
// whose rows repeat.
extern "C" void norm_and_turn(int threads, const Matrix& x, const Matrix& gain, const Matrix& cos, const Matrix& sin,
                              const Matrix& out, Index size, double eps) {
    const Index width = x.columns;
    const float* gains = gain.at(0);
    by_row(threads, x.rows, rows_worth_a_thread(x), 2 * width, [&](Index row, Index, float* room) {
        const float* from = x.read(row, 0, width, room);
        float* to = out.place(row, 0, room + width);
        const Index place = cos.data ? row % cos.rows : 0;
        for (Index head = 0; head < width; head += size) {
            const float* values = from + head;
            if (gains) {
                const float scale = inverse_rms(values, size, eps);
                by_vector(size, EACH_VECTOR(i, n) {
                    store(to + head + i, load(values + i, n) * scale * load(gains + i, n), n);
                });
                values = to + head;
            }
            if (cos.data) turn(values, to + head, cos.at(place), sin.at(place), cos.columns, size, 1);
        }
        out.write(row, 0, width, to);
    });
}

// `grad_gains` starts at zero. Each of its rows gets the sum over an equal group of x's, whatever the threads.
extern "C" void norm_and_turn_backward(int threads, const Matrix& grad, const Matrix& x, const Matrix& gain,
                                       const Matrix& cos, const Matrix& sin, const Matrix& grad_x,
                                       const Matrix& grad_gains, Index size, double eps) {
    const Index width = x.columns;
    const float* gains = gain.at(0);
    by_row(threads, x.rows, pieces(x.rows, grad_gains.rows), 3 * width, [&](Index row, Index group, float* room) {
        const float *from = grad.read(row, 0, width, room), *inputs = x.read(row, 0, width, room + width);
        float *to = grad_x.place(row, 0, room + 2 * width), *sums = grad_gains.at(group);
        const Index place = cos.data ? row % cos.rows : 0;
        for (Index head = 0; head < width; head += size) {
            const float *grads = from + head, *values = inputs + head;
            if (cos.data) {
                turn(grads, to + head, cos.at(place), sin.at(place), cos.columns, size, -1);
                grads = to + head;
            }
            if (!gains) continue;
            const float scale = inverse_rms(values, size, eps);
            Floats along = {};
            by_vector(size, EACH_VECTOR(i, n) {
                Floats product = load(grads + i, n) * (load(values + i, n) * scale);
                along += product * load(gains + i, n);
                store(sums + i, load(sums + i, n) + product, n);
            });
            const float share = total(along) / size * scale;
            by_vector(size, EACH_VECTOR(i, n) {
                store(to + head + i, (load(grads + i, n) * load(gains + i, n) - load(values + i, n) * share) * scale, n);
            });
        }
        grad_x.write(row, 0, width, to);
    });
}

extern "C" void gated(int threads, const Matrix& gate, const Matrix& up, const Matrix& out, Index kind, double limit) {
    const Index width = gate.columns;
    by_kind(kind, limit, [&](auto unit) {
        by_row(threads, gate.rows, rows_worth_a_thread(gate), 2 * width, [&](Index row, Index, float* room) {
            const float *gates = gate.read(row, 0, width, room), *ups = up.read(row, 0, width, room + width);
            float* to = out.place(row, 0, room);
            by_vector(width, EACH_VECTOR(i, n) {
                Floats g = unit.clamped(load(gates + i, n));
                store(to + i, g * sigmoid(unit.inner(g)) * unit.other(load(ups + i, n)), n);
            });
            out.write(row, 0, width, to);
        });
    });
}

extern "C" void gated_backward(int threads, const Matrix& grad, const Matrix& gate, const Matrix& up,
                               const Matrix& grad_gate, const Matrix& grad_up, Index kind, double limit) {
    const Index width = gate.columns;
    by_kind(kind, limit, [&](auto unit) {
        by_row(threads, gate.rows, rows_worth_a_thread(gate), 3 * width, [&](Index row, Index, float* room) {
            const float *gates = gate.read(row, 0, width, room), *ups = up.read(row, 0, width, room + width);
            const float* grads = grad.read(row, 0, width, room + 2 * width);
            float *to_gate = grad_gate.place(row, 0, room), *to_up = grad_up.place(row, 0, room + width);
            by_vector(width, EACH_VECTOR(i, n) {
                Floats given = load(gates + i, n), g = unit.clamped(given), u = load(ups + i, n);
                Floats open = sigmoid(unit.inner(g)), d = load(grads + i, n) * open;
                store(to_gate + i, d * unit.other(u) * unit.slope(given, open), n);
                store(to_up + i, unit.through_other(d * g, u), n);
            });
            grad_gate.write(row, 0, width, to_gate);
            grad_up.write(row, 0, width, to_up);
        });
    });
}

// `chosen` gets each target's log-probability. If there are weights, a row of logits becomes its softmax times
// its weight.
extern "C" void softmax(int threads, const Matrix& logits, const int64_t* targets, const Matrix& weights,
                        const Matrix& chosen) {
    constexpr Index SUMMED_AT_ONCE = 1024;  // A longer sum in fp32 would lose digits.
    const Index width = logits.columns;
    by_row(threads, logits.rows, rows_worth_a_thread(logits), width, [&](Index row, Index, float* room) {
        const float* x = logits.read(row, 0, width, room);
        float* to = weights.data ? logits.place(row, 0, room) : room;
        const float target = x[targets[row]];
        Floats even = filled(target), odd = even;
        Index seen = 0;
        for (; seen + 2 * LANES <= width; seen += 2 * LANES)
            even = maximum(even, load(x + seen)), odd = maximum(odd, load(x + seen + LANES));
        float top = target;
        for (; seen < width; seen++) top = x[seen] > top ? x[seen] : top;
        even = maximum(even, odd);
        for (int lane = 0; lane < LANES; lane++) top = even[lane] > top ? even[lane] : top;
        double sum = 0;
        for (Index start = 0; start < width; start += SUMMED_AT_ONCE) {
            Floats sums = {};
            by_vector(smaller(SUMMED_AT_ONCE, width - start), EACH_VECTOR(i, n) {
                store(to + start + i, exponential(load(x + start + i, n) - top), n);
                sums += load(to + start + i, n);
            });
            sum += total(sums);
        }
        *chosen.at(row) = target - top - __builtin_log(sum);
        if (!weights.data) return;
        const float factor = *weights.at(row) / sum;
        by_vector(width, EACH_VECTOR(i, n) { store(to + i, load(to + i, n) * factor, n); });
        logits.write(row, 0, width, to);
    });
}
