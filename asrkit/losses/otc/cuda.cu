// The forward-backward and Viterbi algorithms over graph.py's graphs. blockIdx.x picks the utterance.
//
// alpha and beta are (frames + 1, states), in float64. Row t is for a path that has used t frames.

#include "common.cuh"

// Every kernel's first parameters.
#define TRELLIS_PARAMETERS                                                                       \
    const float *scores, Index frames, Index classes, const Index *lengths, const Index *bounds, \
        const Index *labels, const double *weights, const double *finals,                        \
        const Index *predecessors, Index ways_in
#define OWN_TRELLIS Trellis(scores, frames, classes, lengths, bounds, labels)

struct Trellis {
    const float* scores;
    const Index* labels;
    Index classes, length, first, stop, states;  // the last is the whole batch's count

    __device__ Trellis(
        const float* scores, Index frames, Index classes, const Index* lengths, const Index* bounds,
        const Index* labels)
        : scores(scores + blockIdx.x * frames * classes), labels(labels), classes(classes),
          length(lengths[blockIdx.x]), first(bounds[blockIdx.x]), stop(bounds[blockIdx.x + 1]),
          states(bounds[gridDim.x]) {}

    __device__ Index at(Index t, Index state) const { return t * states + state; }
    __device__ double start(Index state) const { return state == first ? 0.0 : minus_infinity(); }
    __device__ double emission(Index t, Index state) const { return scores[t * classes + labels[state]]; }
};

// Differences from the largest need only float32, which most GPUs compute many times faster.
struct PathSum {
    double peak = minus_infinity();
    float sum = 0.0f;

    __device__ void add(double score) {
        if (score > peak)
            sum = sum * expf(peak - score) + 1.0f, peak = score;
        else if (score != minus_infinity())
            sum += expf(score - peak);  // which keeps a NaN
    }
    __device__ double total() const { return peak + logf(sum); }
};

// blockIdx.y picks alpha or beta.
__global__ void otc_alpha_beta(
    TRELLIS_PARAMETERS, const Index* successors, Index ways_out, double* alpha, double* beta,
    double* totals) {
    Trellis own = OWN_TRELLIS;
    for (Index step = 0; step <= own.length; step++) {
        for (Index state = own.first + threadIdx.x; state < own.stop; state += blockDim.x) {
            PathSum paths;
            if (!step && blockIdx.y) {
                beta[own.at(own.length, state)] = finals[state];
            } else if (!step) {
                alpha[own.at(0, state)] = own.start(state);
            } else if (blockIdx.y) {
                Index t = own.length - step;
                paths.add(beta[own.at(t + 1, state)] + own.emission(t, state));
                for (Index way = 0; way < ways_out; way++)
                    if (Index next = successors[state * ways_out + way]; next != NO_STATE)
                        paths.add(beta[own.at(t + 1, next)] + own.emission(t, next) + weights[next]);
                beta[own.at(t, state)] = paths.total();
            } else {
                Index t = step - 1;
                paths.add(alpha[own.at(t, state)]);
                for (Index way = 0; way < ways_in; way++)
                    if (Index before = predecessors[state * ways_in + way]; before != NO_STATE)
                        paths.add(alpha[own.at(t, before)] + weights[state]);
                alpha[own.at(t + 1, state)] = paths.total() + own.emission(t, state);
            }
        }
        __syncthreads();
    }
    if (blockIdx.y || threadIdx.x) return;
    PathSum paths;
    for (Index state = own.first; state < own.stop; state++)
        paths.add(alpha[own.at(own.length, state)] + finals[state]);
    totals[blockIdx.x] = paths.total();
}

// `posteriors` starts as zeros. A thread has a whole frame, so that its sums have a fixed order.
__global__ void otc_classes(
    TRELLIS_PARAMETERS, const double* __restrict__ alpha, const double* __restrict__ beta,
    const double* __restrict__ totals, float* __restrict__ posteriors) {
    Trellis own = OWN_TRELLIS;
    Index t = (Index)blockIdx.y * blockDim.x + threadIdx.x;
    double total = totals[blockIdx.x];
    if (t >= own.length || total == minus_infinity()) return;
    posteriors += (blockIdx.x * frames + t) * classes;
    for (Index state = own.first; state < own.stop; state++) {
        float occupancy = expf(alpha[own.at(t + 1, state)] + beta[own.at(t + 1, state)] - total);
        if (occupancy != 0.0f) posteriors[labels[state]] += occupancy;  // most are zero
    }
}

// `entries` starts as zeros. A thread has a state at all frames.
__global__ void otc_entries(
    TRELLIS_PARAMETERS, const double* __restrict__ alpha, const double* __restrict__ beta,
    const double* __restrict__ totals, float* __restrict__ entries) {
    Trellis own = OWN_TRELLIS;
    Index state = own.first + (Index)blockIdx.y * blockDim.x + threadIdx.x;
    double total = totals[blockIdx.x], count = 0.0;
    if (state >= own.stop || total == minus_infinity()) return;
    for (Index t = 0; t < own.length; t++) {
        double onwards = weights[state] + own.emission(t, state) + beta[own.at(t + 1, state)] - total;
        for (Index way = 0; way < ways_in; way++)
            if (Index before = predecessors[state * ways_in + way]; before != NO_STATE)
                count += expf(alpha[own.at(t, before)] + onwards);
    }
    entries[state] = count;
}

// `alpha` has two rows, used in turn. In `moves` (frames, states), 0 is to stay, and 1 + k to come
// from predecessor k. `paths` starts as NO_STATE. Of equal scores the first wins.
__global__ void otc_viterbi(
    TRELLIS_PARAMETERS, double* alpha, short* moves, double* best_scores, Index* paths) {
    Trellis own = OWN_TRELLIS;
    for (Index state = own.first + threadIdx.x; state < own.stop; state += blockDim.x)
        alpha[state] = own.start(state);
    __syncthreads();
    for (Index t = 0; t < own.length; t++) {
        const double* earlier = alpha + own.at(t % 2, 0);
        for (Index state = own.first + threadIdx.x; state < own.stop; state += blockDim.x) {
            double peak = earlier[state];
            short move = 0;
            for (Index way = 0; way < ways_in; way++) {
                Index before = predecessors[state * ways_in + way];
                if (before != NO_STATE && earlier[before] + weights[state] > peak)
                    peak = earlier[before] + weights[state], move = way + 1;
            }
            alpha[own.at(1 - t % 2, state)] = peak + own.emission(t, state);
            moves[own.at(t, state)] = move;
        }
        __syncthreads();
    }
    if (threadIdx.x) return;
    double best = minus_infinity();
    Index state = own.first;
    for (Index last = own.first; last < own.stop; last++) {
        double score = alpha[own.at(own.length % 2, last)] + finals[last];
        if (score > best || score != score) best = score, state = last;
    }
    best_scores[blockIdx.x] = best;
    if (!(best > minus_infinity())) return;
    for (Index t = own.length - 1; t >= 0; t--) {
        paths[blockIdx.x * frames + t] = state;
        if (short move = moves[own.at(t, state)]) state = predecessors[state * ways_in + move - 1];
    }
}
