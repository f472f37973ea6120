// What the kernels share: vectors as wide as the CPU's, and a view of a tensor.
#pragma once
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512BW__) && !defined(LANES)
#define LANES 16
#elif !defined(LANES)
#define LANES 8
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef int64_t Index;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint64_t Doubles __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INFINITE = __builtin_inff();
// Adding it rounds a float to an integer, and leaves that integer in the sum's low bits.
constexpr float ROUNDER = 3 << 22;

INLINE constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Index larger(Index a, Index b) { return a > b ? a : b; }
INLINE constexpr Index pieces(Index total, Index size) { return (total + size - 1) / size; }
INLINE constexpr Index rounded_up(Index total, Index size) { return pieces(total, size) * size; }

template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
    Vector value;
};

// Lanes past `count` read as zero, and are not written.
template <class Vector = Floats, class Element>
INLINE Vector load(const Element* from, Index count = LANES) {
    if (count >= LANES) return ((const Unaligned<Vector>*)from)->value;
    Vector vector = {};
    if (count > 0) memcpy(&vector, from, count * sizeof(Element));
    return vector;
}

template <class Vector, class Element>
INLINE void store(Element* to, Vector vector, Index count = LANES) {
    if (count >= LANES) {
        ((Unaligned<Vector>*)to)->value = vector;
    } else if (count > 0) {
        Vector copy = vector;  // Only this one has to leave its register.
        memcpy(to, &copy, count * sizeof(Element));
    }
}

// Calls `visit(start, count)` for each vector of an array. The count is a constant in all but the last.
template <class Visit>
INLINE void by_vector(Index length, Visit visit) {
    Index start = 0;
    for (; start + LANES <= length; start += LANES) visit(start, LANES);
    if (start < length) visit(start, length - start);
}
#define EACH_VECTOR(i, count) [&](Index i, Index count) __attribute__((always_inline))

INLINE Floats filled(float value) { return value - Floats{}; }
// Keeps the compiler from fusing the multiplication that made `x` with a later addition, as it does only at times.
INLINE Floats unfused(Floats x) {
#if LANES == 16 && !defined(__AVX512BW__)
    asm("" : "+m"(x));
#else
    asm("" : "+v"(x));
#endif
    return x;
}

INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Combines all lanes with `both`, in a tree.
template <class Vector, class Both>
INLINE auto reduced(Vector x, Both both) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        Words partners;
        UNROLLED for (int lane = 0; lane < LANES; lane++) partners[lane] = lane ^ half;
        x = both(x, __builtin_shuffle(x, partners));
    }
    return x[0];
}

template <class Vector>
INLINE auto total(Vector x) {
    return reduced(x, [](Vector a, Vector b) { return a + b; });
}

INLINE float highest(Floats x) { return reduced(x, [](Floats a, Floats b) { return maximum(a, b); }); }

// Swaps the second `half` lanes of each block of `a` with the first of `b`.
template <class Vector>
INLINE void exchange(Vector& a, Vector& b, int half) {
    Words upper, lower;
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        upper[lane] = lane & half ? LANES + lane - half : lane;
        lower[lane] = lane & half ? LANES + lane : lane + half;
    }
    const Vector old = a;
    a = __builtin_shuffle(old, b, upper), b = __builtin_shuffle(old, b, lower);
}

// Transposes LANES vectors, by swapping ever smaller blocks across the diagonal.
template <class Vector>
INLINE void transpose(Vector* rows) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int row = 0; row < LANES; row++)
            if (!(row & half)) exchange(rows[row], rows[row + half], half);
}

// Reduces each of LANES vectors to one lane of the result. They are overwritten.
template <class Vector, class Both>
INLINE Vector by_lane(Vector* rows, Both both) {
    UNROLLED for (int half = 1; half < LANES; half *= 2)
        UNROLLED for (int row = 0; row < LANES; row += 2 * half) {
            exchange(rows[row], rows[row + half], half);
            rows[row] = both(rows[row], rows[row + half]);
        }
    return rows[0];
}

INLINE Floats root(Floats x) {
#if LANES == 16 && !defined(__AVX512BW__)
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#else
    asm("vsqrtps %0, %0" : "+v"(x));
#endif
    return x;
}

INLINE float dot(const float* a, const float* b, Index length) {
    Floats even = {}, odd = {};
    by_vector(length, EACH_VECTOR(i, n) {
        Floats sum = even + load(a + i, n) * load(b + i, n);
        even = odd, odd = sum;
    });
    return total(even + odd);
}

// e^x for x up to 88, as 2^n times a Taylor series in the rest. Below -87 it is 0.
INLINE Floats exponential(Floats x) {
    Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Floats rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first is exact.
    Floats series = rest * (1.f / 720) + 1.f / 120;
    series = (((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest;
    series = (series + 1) * rest + 1;
    return x < -87 ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(x < -88 ? filled(88) : -x)); }

// Near 0 it is a Taylor series, since the sigmoid's form would lose digits there.
INLINE Floats hyperbolic_tangent(Floats x) {
    Floats square = x * x;
    Floats series = (((square * (62.f / 2835) - 17.f / 315) * square + 2.f / 15) * square - 1.f / 3) * square * x + x;
    return square < 0.09f ? series : 2 * sigmoid(2 * x) - 1;
}

// A tensor of two dimensions, in fp32 or bf16. A missing one has no data. `native.py` has the same fields.
struct Matrix {
    void* data;
    Index rows, columns, row_step, column_step, is_bf16;

    float* at(Index row, Index column = 0) const { return (float*)data + row * row_step + column * column_step; }
    Matrix transposed() const { return {data, columns, rows, column_step, row_step, is_bf16}; }

    // A part of a row in fp32: where it lies, or else converted into `room`.
    const float* read(Index row, Index column, Index length, float* room) const {
        if (!is_bf16) return at(row, column);
        const uint16_t* from = (uint16_t*)data + row * row_step + column;
        by_vector(length, EACH_VECTOR(i, n) {
            store(room + i, __builtin_convertvector(load<Halves>(from + i, n), Words) << 16, n);
        });
        return room;
    }

    // Where to compute a part of a row, so that `write` has least to do.
    float* place(Index row, Index column, float* room) const { return is_bf16 ? room : at(row, column); }

    void write(Index row, Index column, Index length, const float* values) const {
        if (!is_bf16) {
            if (values != at(row, column)) memcpy(at(row, column), values, 4 * length);
            return;
        }
        uint16_t* to = (uint16_t*)data + row * row_step + column;
        by_vector(length, EACH_VECTOR(i, n) {
            Floats x = load(values + i, n);
            Words nearest_even = ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16;
            store(to + i, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves), n);
        });
    }
};

// While it lives, this thread takes subnormal numbers for zero. Some CPUs need a hundred cycles for each.
struct NoSubnormals {
    unsigned before = __builtin_ia32_stmxcsr();
    NoSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~NoSubnormals() { __builtin_ia32_ldmxcsr(before); }
};

// Scratch memory that a thread keeps from call to call.
struct Scratch {
    float* data = nullptr;
    Index size = 0;
    ~Scratch() { free(data); }

    float* reserve(Index floats) {
        if (floats > size) {
            free(data);
            data = (float*)aligned_alloc(64, 4 * (size = rounded_up(floats, 16)));
            if (!data) abort();
        }
        return data;
    }
};
static thread_local Scratch scratch;

// Divides tasks among a team. Each thread starts on an even share of its own, which is where the kernel before
// has left that part of the tensor in its cache, and then helps with the others' shares.
struct Shares {
    static constexpr int MOST = 256;
    struct alignas(64) Counter {
        Index taken;
    } counters[MOST];
    int count;

    explicit Shares(int threads) : count(smaller(threads, MOST)) { reset(); }
    void reset() {
        for (int share = 0; share < count; share++) counters[share].taken = 0;
    }

    // Every thread of the team calls this, and none waits for the others.
    template <class Visit>
    void each(Index tasks, Visit visit) {
        for (int turn = 0; turn < count; turn++) {
            const Index share = (omp_get_thread_num() + turn) % count, start = tasks * share / count;
            const Index size = tasks * (share + 1) / count - start;
            Index* taken = &counters[share].taken;
            for (Index next; __atomic_load_n(taken, __ATOMIC_RELAXED) < size && (next = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < size;)
                visit(start + next);
        }
    }
};

// Calls `visit(row, group, room)` with `floats` of scratch. One thread takes each group's rows, in order.
template <class Visit>
static void by_row(int threads, Index rows, Index group_size, Index floats, Visit visit) {
    Shares shares(threads);
#pragma omp parallel num_threads(threads) if (rows > group_size)
    {
        NoSubnormals fast;
        float* room = scratch.reserve(floats);
        shares.each(pieces(rows, group_size), [&](Index group) {
            for (Index row = group * group_size; row < smaller(rows, (group + 1) * group_size); row++) visit(row, group, room);
        });
    }
}
