// The five primitives of the fused transducer loss. primitives.py says what each computes.
//
// source.py defines the constants that it shares with Python.

#include "common.cuh"

// The joint

__device__ inline float activate(int activation, float x) {
    if (activation == RELU) return x < 0.0f ? 0.0f : x;  // fmaxf would hide a NaN
    return activation == TANH ? tanhf(x) : 1.0f / (1.0f + expf(-x));
}

__device__ inline float slope(int activation, float x) {
    if (activation == RELU) return x > 0.0f ? 1.0f : 0.0f;
    float stretch = activation == TANH ? 2.0f : 1.0f;  // tanh(x) = 2 sigmoid(2 x) - 1
    float decay = expf(-fabsf(stretch * x));
    return stretch * stretch * decay / ((1.0f + decay) * (1.0f + decay));
}

// In gather, score and softmax_gradient, threadIdx.y picks a cell. The blockDim.x threads that share
// it, at most a warp, take its row's packs in turn, so that neighbours read neighbouring memory.

template <class T>
__global__ void gather(
    const float* __restrict__ encoded, const float* __restrict__ predicted, Index activation,
    Index seed, Index threshold, float gain, const int* __restrict__ frames,
    const int* __restrict__ states, Index count, Index width, T* __restrict__ hidden) {
    constexpr int N = Pack<T>::size;
    Index row = thread_row();
    if (row >= count) return;
    int frame = frames[row], state = states[row];
    Dropout dropout(seed, threshold, gain, frame, state);
    for (int first = threadIdx.x * N; first < width; first += blockDim.x * N) {
        auto left = load<N>(encoded + frame * width + first);
        auto right = load<N>(predicted + state * width + first);
        Pack<T> result;
#pragma unroll
        for (int k = 0; k < N; k++) {
            float sum = left.at[k] + right.at[k];
            result.at[k].set(activate(activation, sum) * dropout.factor(first + k));
        }
        store(hidden + row * width + first, result);
    }
}

template <class T>
__global__ void score(
    const T* __restrict__ logits, Index count, Index stride, Index blank, Index durations,
    const int* __restrict__ labels, float* __restrict__ scores) {
    constexpr int N = Pack<T>::size;
    Index row = thread_row();
    LogSumExp classes;
    // A thread with no row still takes part in its warp's shuffles.
    for (int first = threadIdx.x * N; row < count && first <= blank; first += blockDim.x * N) {
        auto pack = load<N>(logits + row * stride + first);
        float values[N], peak = LOWEST;
#pragma unroll
        for (int k = 0; k < N; k++) {
            values[k] = first + k <= (int)blank ? pack.at[k].get() : (float)minus_infinity();
            peak = fmaxf(peak, values[k]);
        }
        classes.raise_to(peak);
#pragma unroll
        for (int k = 0; k < N; k++) classes.add(values[k]);
    }
    classes.merge_row();
    if (row >= count || threadIdx.x) return;

    logits += row * stride;
    scores += row * (NUM_SCORES + durations);
    scores[BLANK] = classes.log_probability(logits[blank].get());
    scores[LABEL] = classes.log_probability(logits[labels[row]].get());
    scores[NORM] = classes.peak + logf(classes.sum);
    LogSumExp jumps;
    for (int d = 0; d < durations; d++) {
        jumps.raise_to(logits[blank + 1 + d].get());
        jumps.add(logits[blank + 1 + d].get());
    }
    for (int d = 0; d < durations; d++)
        scores[NUM_SCORES + d] = jumps.log_probability(logits[blank + 1 + d].get());
}

__device__ inline float clamped(float gradient, float clamp) {
    return gradient > clamp ? clamp : gradient < -clamp ? -clamp : gradient;  // NaN stays NaN
}

template <class T>
__global__ void softmax_gradient(
    T* __restrict__ logits, Index count, Index stride, Index blank, Index durations,
    const int* __restrict__ labels, const float* __restrict__ scores,
    const float* __restrict__ posteriors, const float* __restrict__ scales, float clamp) {
    constexpr int N = Pack<T>::size;
    Index row = thread_row();
    if (row >= count) return;
    scores += row * (NUM_SCORES + durations);
    posteriors += row * (NUM_ARCS + durations);
    int label = labels[row];
    float by_blank = posteriors[BLANK], by_label = posteriors[LABEL], norm = scores[NORM];
    float scale = scales[row];
    // The arcs' entries are small differences, so they come from the more exact scores.
    float at_label = by_label * expm1f(scores[LABEL]) + by_blank * expf(scores[LABEL]);
    float at_blank = by_blank * expm1f(scores[BLANK]) + by_label * expf(scores[BLANK]);
    float by_any_duration = 0.0f;
    for (int d = 0; d < durations; d++) by_any_duration += posteriors[NUM_ARCS + d];

    for (int first = threadIdx.x * N; first < stride; first += blockDim.x * N) {
        auto pack = load<N>(logits + row * stride + first);
#pragma unroll
        for (int k = 0; k < N; k++) {
            int d = first + k - (int)blank - 1;
            float gradient = __expf(pack.at[k].get() - norm) * (by_blank + by_label);
            if (first + k == label) gradient = at_label;
            if (d == -1) gradient = at_blank;
            if (d >= 0) {
                gradient = 0.0f;  // in the padding
                if (d < durations)
                    gradient =
                        expf(scores[NUM_SCORES + d]) * by_any_duration - posteriors[NUM_ARCS + d];
            }
            pack.at[k].set(clamped(gradient, clamp) * scale);
        }
        store(logits + row * stride + first, pack);
    }
}

// A warp takes SCATTER_CELLS cells in a row, and each thread SCATTER_UNITS hidden units a warp apart,
// so that its atomic additions coalesce. A frame's cells follow each other and are summed in registers.
template <class T>
__global__ void scatter(
    const float* __restrict__ encoded, const float* __restrict__ predicted, Index activation,
    Index seed, Index threshold, float gain, const int* __restrict__ frames,
    const int* __restrict__ states, Index count, Index width, const T* __restrict__ grad_hidden,
    float* grad_encoded, float* grad_predicted) {
    Index start = thread_row() * SCATTER_CELLS;
    Index stop = start + SCATTER_CELLS < count ? start + SCATTER_CELLS : count;
    int first_unit = blockIdx.y * blockDim.x * SCATTER_UNITS + threadIdx.x;
    float frame_sums[SCATTER_UNITS] = {};
    for (Index row = start; row < stop; row++) {
        int frame = frames[row], state = states[row];
        bool ends_frame = row + 1 == stop || frames[row + 1] != frame;
        Dropout dropout(seed, threshold, gain, frame, state);
        // All the loads come first, so that their waits overlap. Past the row, the last unit stands in.
        float sums[SCATTER_UNITS], gradients[SCATTER_UNITS];
#pragma unroll
        for (int k = 0; k < SCATTER_UNITS; k++) {
            int unit = first_unit + k * blockDim.x;
            unit = unit < width ? unit : width - 1;
            sums[k] = encoded[frame * width + unit] + predicted[state * width + unit];
            gradients[k] = grad_hidden[row * width + unit].get();
        }
#pragma unroll
        for (int k = 0; k < SCATTER_UNITS; k++) {
            int unit = first_unit + k * blockDim.x;
            float gradient = gradients[k] * slope(activation, sums[k]) * dropout.factor(unit);
            if (unit >= width) continue;
            atomicAdd(&grad_predicted[state * width + unit], gradient);
            frame_sums[k] += gradient;
            if (ends_frame) {
                atomicAdd(&grad_encoded[frame * width + unit], frame_sums[k]);
                frame_sums[k] = 0.0f;
            }
        }
    }
}

// The lattice, in float64. `sizes` is (B, 3): each utterance's frames, states and first cell.

__device__ inline double log_add(double a, double b) {
    double high = a > b ? a : b, low = a > b ? b : a;
    return low == minus_infinity() ? high : high + log1p(exp(low - high));
}

// One utterance. Arc (kind, d) is a blank or a label with the d-th duration; an RNN-T has
// one arc of each kind, of which blank moves one frame and the label none.
struct Lattice {
    const float* scores;
    const Index* jumps;
    int durations, frames, states;
    Index first_cell;
    float sigma;

    __device__ Lattice(
        const float* scores, const Index* sizes, const Index* jumps, Index durations, float sigma)
        : scores(scores), jumps(jumps), durations(durations), frames(sizes[0]), states(sizes[1]),
          first_cell(sizes[2]), sigma(sigma) {}

    __device__ Index cell(int t, int u) const { return first_cell + (Index)t * states + u; }
    __device__ int arcs_per_kind() const { return durations ? durations : 1; }
    __device__ int jump(int kind, int d) const { return durations ? jumps[d] : kind == BLANK; }

    __device__ double weight(int t, int u, int kind, int d) const {
        const float* row = scores + cell(t, u) * (NUM_SCORES + durations);
        return durations ? (double)row[kind] + row[NUM_SCORES + d] - sigma : row[kind];
    }

    // The log-sum of all paths from the start that enter (t, u) by this arc.
    __device__ double entering(const double* alpha, int t, int u, int kind, int d) const {
        int from_t = t - jump(kind, d), from_u = u - (kind == LABEL);
        if (from_t < 0 || from_u < 0 || (from_t == t && from_u == u)) return minus_infinity();
        return alpha[cell(from_t, from_u)] + weight(from_t, from_u, kind, d);
    }

    // The log-sum of all paths that leave (t, u) by this arc and end with a blank onto frame T.
    __device__ double leaving(const double* beta, int t, int u, int kind, int d) const {
        int to_t = t + jump(kind, d), to_u = u + (kind == LABEL);
        if (kind == BLANK && to_t == frames && to_u == states - 1) return weight(t, u, kind, d);
        if (to_t >= frames || to_u >= states || (to_t == t && to_u == u)) return minus_infinity();
        return weight(t, u, kind, d) + beta[cell(to_t, to_u)];
    }
};

// Blocks (b, 0) and (b, 1) compute alpha and beta in parallel, an anti-diagonal at a time.
// Threads stride over the diagonal, so U has no limit.
__global__ void alpha_beta(
    const float* scores, const Index* sizes, const Index* jumps, Index durations, float sigma,
    double* alpha, double* beta) {
    Lattice lattice(scores, sizes + 3 * (Index)blockIdx.x, jumps, durations, sigma);
    bool backward = blockIdx.y;
    int diagonals = lattice.frames + lattice.states - 1;
    for (int step = 0; step < diagonals; step++) {
        int diagonal = backward ? diagonals - 1 - step : step;
        int lowest = diagonal < lattice.frames ? 0 : diagonal - lattice.frames + 1;
        for (int u = lowest + threadIdx.x; u < lattice.states && u <= diagonal; u += blockDim.x) {
            int t = diagonal - u;
            double total = !backward && step == 0 ? 0.0 : minus_infinity();
            for (int kind = BLANK; kind <= LABEL; kind++)
                for (int d = 0; d < lattice.arcs_per_kind(); d++)
                    total = log_add(total, backward ? lattice.leaving(beta, t, u, kind, d)
                                                    : lattice.entering(alpha, t, u, kind, d));
            (backward ? beta : alpha)[lattice.cell(t, u)] = total;
        }
        __syncthreads();
    }
}

// The blocks (b, any) share utterance b's cells.
__global__ void arc_posteriors(
    const float* scores, const Index* sizes, const Index* jumps, Index durations, float sigma,
    const double* alpha, const double* beta, float* losses, float* posteriors) {
    Lattice lattice(scores, sizes + 3 * (Index)blockIdx.x, jumps, durations, sigma);
    double total = lattice.frames ? beta[lattice.first_cell] : 0.0;
    if (blockIdx.y == 0 && threadIdx.x == 0) losses[blockIdx.x] = 0.0 - total;
    if (total == minus_infinity()) total = not_a_number();

    Index count = (Index)lattice.frames * lattice.states, stride = (Index)gridDim.y * blockDim.x;
    for (Index i = (Index)blockIdx.y * blockDim.x + threadIdx.x; i < count; i += stride) {
        int t = (int)i / lattice.states, u = (int)i % lattice.states;
        double before = alpha[lattice.cell(t, u)] - total, by_blanks = 0.0, by_labels = 0.0;
        float* row = posteriors + lattice.cell(t, u) * (NUM_ARCS + durations);
        for (int d = 0; d < lattice.arcs_per_kind(); d++) {
            double by_blank = exp(before + lattice.leaving(beta, t, u, BLANK, d));
            double by_label = exp(before + lattice.leaving(beta, t, u, LABEL, d));
            if (durations) row[NUM_ARCS + d] = by_blank + by_label;
            by_blanks += by_blank;
            by_labels += by_label;
        }
        row[BLANK] = by_blanks;
        row[LABEL] = by_labels;
    }
}
