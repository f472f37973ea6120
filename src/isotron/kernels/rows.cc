// What works on a row at a time: norms, rotary positions, activations and the softmax of the loss.
// Each makes one pass over memory, and computes in fp32.
#include "rows.h"

namespace {

Index rows_worth_a_thread(const Matrix& x) { return pieces(8192, x.columns); }

// The heads' sums and roots do not wait for each other if they come before all else.
INLINE void inverse_rms_by_head(const float* x, Index width, Index size, float eps, float* scales) {
    for (Index head = 0; head < width; head += size) *scales++ = inverse_rms(x + head, size, eps);
}

}  // namespace

// A row holds heads of `size`. Each is normalised if there is a weight, and then turned if there are angles,
// whose rows repeat.
extern "C" void norm_and_turn(int threads, const Matrix& x, const Matrix& weight, const Matrix& cos, const Matrix& sin,
                              const Matrix& out, Index size, double eps) {
    const Index width = x.columns;
    const float* weights = weight.at(0);
    by_row(threads, x.rows, rows_worth_a_thread(x), 3 * width, [&](Index row, Index, float* room) {
        const float* from = x.read(row, 0, width, room);
        float* to = out.place(row, 0, room + width);
        const Index place = cos.data ? row % cos.rows : 0;
        float* scales = room + 2 * width;
        if (weights) inverse_rms_by_head(from, width, size, eps, scales);
        for (Index head = 0; head < width; head += size) {
            const float* values = from + head;
            if (const float scale = weights ? *scales++ : 0; weights) {
                by_vector(size, EACH_VECTOR(i, n) { store(to + head + i, load(values + i, n) * scale * load(weights + i, n), n); });
                values = to + head;
            }
            if (cos.data) turn(values, to + head, cos.at(place), sin.at(place), cos.columns, size, 1);
        }
        out.write(row, 0, width, to);
    });
}

// `grad_weights` starts at zero. Each of its rows gets the sum over an equal group of x's, whatever the threads.
extern "C" void norm_and_turn_backward(int threads, const Matrix& grad, const Matrix& x, const Matrix& weight,
                                       const Matrix& cos, const Matrix& sin, const Matrix& grad_x,
                                       const Matrix& grad_weights, Index size, double eps) {
    const Index width = x.columns;
    const float* weights = weight.at(0);
    by_row(threads, x.rows, pieces(x.rows, grad_weights.rows), 4 * width, [&](Index row, Index group, float* room) {
        const float *from = grad.read(row, 0, width, room), *inputs = x.read(row, 0, width, room + width);
        float *to = grad_x.place(row, 0, room + 2 * width), *sums = grad_weights.at(group);
        const Index place = cos.data ? row % cos.rows : 0;
        float* scales = room + 3 * width;
        if (weights) inverse_rms_by_head(inputs, width, size, eps, scales);
        for (Index head = 0; head < width; head += size) {
            const float *grads = from + head, *values = inputs + head;
            if (cos.data) {
                turn(grads, to + head, cos.at(place), sin.at(place), cos.columns, size, -1);
                grads = to + head;
            }
            if (!weights) continue;
            const float scale = *scales++;
            Floats along = {};
            by_vector(size, EACH_VECTOR(i, n) {
                Floats product = load(grads + i, n) * (load(values + i, n) * scale);
                along += product * load(weights + i, n);
                store(sums + i, load(sums + i, n) + product, n);
            });
            const float share = total(along) * (scale / size);
            by_vector(size, EACH_VECTOR(i, n) {
                store(to + head + i, (load(grads + i, n) * load(weights + i, n) - load(values + i, n) * share) * scale, n);
            });
        }
        grad_x.write(row, 0, width, to);
    });
}

// LayerNorm. The bias may be missing.
extern "C" void layer_norm(int threads, const Matrix& x, const Matrix& weight, const Matrix& bias, const Matrix& out,
                           double eps) {
    const Index width = x.columns;
    by_row(threads, x.rows, rows_worth_a_thread(x), width, [&](Index row, Index, float* room) {
        float* to = out.place(row, 0, room);
        normalise(x.read(row, 0, width, room), to, width, weight.at(0), bias.at(0), true, eps);
        out.write(row, 0, width, to);
    });
}

// `sums` starts at zero, and has the weight's gradient and then the bias's, for each equal group of rows.
extern "C" void layer_norm_backward(int threads, const Matrix& grad, const Matrix& x, const Matrix& weight,
                                    const Matrix& grad_x, const Matrix& sums, double eps) {
    const Index width = x.columns;
    by_row(threads, x.rows, pieces(x.rows, sums.rows), 2 * width, [&](Index row, Index group, float* room) {
        const float *grads = grad.read(row, 0, width, room), *inputs = x.read(row, 0, width, room + width);
        float *centred = room + width, *to = grad_x.place(row, 0, room), *sum = sums.at(group);
        subtract(inputs, centred, width, mean_of(inputs, width));
        const float scale = inverse_rms(centred, width, eps);
        Floats along = {}, level = {};
        by_vector(width, EACH_VECTOR(i, n) {
            const Floats g = load(grads + i, n), product = g * (load(centred + i, n) * scale), w = load(weight.at(0, i), n);
            along += product * w, level += g * w;
            store(sum + i, load(sum + i, n) + product, n), store(sum + width + i, load(sum + width + i, n) + g, n);
        });
        const float share = total(along) / width * scale, mean = total(level) / width;
        by_vector(width, EACH_VECTOR(i, n) {
            store(to + i, (load(grads + i, n) * load(weight.at(0, i), n) - mean - load(centred + i, n) * share) * scale, n);
        });
        grad_x.write(row, 0, width, to);
    });
}

// Without `up`, this is the activation alone.
extern "C" void gated(int threads, const Matrix& gate, const Matrix& up, const Matrix& out, Index kind, double limit) {
    const Index width = gate.columns;
    by_kind(kind, limit, [&](auto unit) {
        by_row(threads, gate.rows, rows_worth_a_thread(gate), 2 * width, [&](Index row, Index, float* room) {
            float* to = out.place(row, 0, room);
            activate(unit, gate.read(row, 0, width, room), up.data ? up.read(row, 0, width, room + width) : nullptr, to, width);
            out.write(row, 0, width, to);
        });
    });
}

extern "C" void gated_backward(int threads, const Matrix& grad, const Matrix& gate, const Matrix& up,
                               const Matrix& grad_gate, const Matrix& grad_up, Index kind, double limit) {
    const Index width = gate.columns;
    by_kind(kind, limit, [&](auto unit) {
        by_row(threads, gate.rows, rows_worth_a_thread(gate), 3 * width, [&](Index row, Index, float* room) {
            const float *gates = gate.read(row, 0, width, room), *grads = grad.read(row, 0, width, room + 2 * width);
            const float* ups = up.data ? up.read(row, 0, width, room + width) : nullptr;
            float *to_gate = grad_gate.place(row, 0, room), *to_up = ups ? grad_up.place(row, 0, room + width) : nullptr;
            by_vector(width, EACH_VECTOR(i, n) {
                const Floats given = load(gates + i, n), g = unit.clamped(given), open = unit.gate(g), d = load(grads + i, n);
                Floats through = d * unit.slope(given, open);
                if (ups) {
                    const Floats u = load(ups + i, n);
                    through *= unit.other(u);
                    store(to_up + i, unit.through_other(d * open * g, u), n);
                }
                store(to_gate + i, through, n);
            });
            grad_gate.write(row, 0, width, to_gate);
            if (ups) grad_up.write(row, 0, width, to_up);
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
