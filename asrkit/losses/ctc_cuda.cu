// The CTC loss and its gradient. State 2 u + 1 is token u, and the even states are blanks.
//
// alpha and beta are (B, frames, 2 labels + 1), in float64. Only alpha counts its own frame's class.

#include "common.cuh"

struct Utterance {
    const float* log_probs;
    const Index* tokens;
    Index classes, first, stride;  // of its states in alpha and beta
    int length, states;

    __device__ Utterance(
        const float* log_probs, const Index* tokens, const Index* lengths, Index frames,
        Index classes, Index labels)
        : log_probs(log_probs + blockIdx.x * frames * classes), tokens(tokens + blockIdx.x * labels),
          classes(classes), first(blockIdx.x * frames * (2 * labels + 1)), stride(2 * labels + 1),
          length(lengths[2 * blockIdx.x]), states(2 * lengths[2 * blockIdx.x + 1] + 1) {}

    __device__ Index at(int t, int state) const { return first + t * stride + state; }
    __device__ Index label(int state) const { return state % 2 ? tokens[state / 2] : classes - 1; }
    __device__ bool exists(Index label) const { return label >= 0 && label < classes; }
    // Whether `state` can be reached from two states before, past a blank.
    __device__ bool skips(int state) const {
        return state >= 2 && state < states && label(state) != label(state - 2);
    }
    __device__ double emission(int t, int state) const {
        return exists(label(state)) ? log_probs[t * classes + label(state)] : not_a_number();
    }
};

// Differences from the largest need only float32, which most GPUs compute many times faster.
__device__ inline double log_sum(double a, double b, double c) {
    double peak = fmax(a, fmax(b, c));
    if (peak == minus_infinity()) return a + b + c;  // which keeps a NaN
    return peak + logf(expf(a - peak) + expf(b - peak) + expf(c - peak));
}

// blockIdx.x picks the utterance, and blockIdx.y alpha or beta. `totals` gets the log-likelihoods.
__global__ void ctc_alpha_beta(
    const float* log_probs, const Index* tokens, const Index* lengths, Index frames, Index classes,
    Index labels, double* alpha, double* beta, double* totals) {
    Utterance own(log_probs, tokens, lengths, frames, classes, labels);
    double none = minus_infinity();
    for (int step = 0; step < own.length; step++) {
        int t = blockIdx.y ? own.length - 1 - step : step;
        for (int state = threadIdx.x; state < own.states; state += blockDim.x) {
            if (blockIdx.y) {
                auto to = [&](int next) { return beta[own.at(t + 1, next)] + own.emission(t + 1, next); };
                double last = state + 2 >= own.states ? 0.0 : none;
                beta[own.at(t, state)] = !step ? last : log_sum(
                    to(state), state + 1 < own.states ? to(state + 1) : none,
                    own.skips(state + 2) ? to(state + 2) : none);
            } else {
                auto from = [&](int before) { return alpha[own.at(t - 1, before)]; };
                double first = state < 2 ? 0.0 : none;
                alpha[own.at(t, state)] = own.emission(t, state) + (!step ? first : log_sum(
                    from(state), state ? from(state - 1) : none,
                    own.skips(state) ? from(state - 2) : none));
            }
        }
        __syncthreads();
    }
    if (blockIdx.y || threadIdx.x) return;
    auto end = [&](int state) {
        return own.length && state >= 0 ? alpha[own.at(own.length - 1, state)] : none;
    };
    totals[blockIdx.x] = log_sum(end(own.states - 1), end(own.states - 2), none);
}

// `grad` starts as zeros. A thread has a whole frame, so that its sums have a fixed order.
__global__ void ctc_gradient(
    const float* log_probs, const Index* tokens, const Index* lengths, Index frames, Index classes,
    Index labels, const double* __restrict__ alpha, const double* __restrict__ beta,
    const double* __restrict__ totals, const float* __restrict__ grad_losses, float* __restrict__ grad) {
    Utterance own(log_probs, tokens, lengths, frames, classes, labels);
    Index t = (Index)blockIdx.y * blockDim.x + threadIdx.x;
    double total = totals[blockIdx.x];
    if (t >= own.length || total == minus_infinity()) return;
    grad += (blockIdx.x * frames + t) * classes;
    float by_blank = 0.0f;
    for (int state = 0; state < own.states; state++) {
        Index index = own.at(t, state);
        float part = -grad_losses[blockIdx.x] * expf(alpha[index] + beta[index] - total);
        if (state % 2 == 0)
            by_blank += part;
        else if (own.exists(own.label(state)))
            grad[own.label(state)] += part;
    }
    grad[classes - 1] += by_blank;
}
