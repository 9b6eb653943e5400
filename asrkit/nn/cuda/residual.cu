// A block's residual connections with their dropout and layer norm, and the feed-forward activation.
// A row's width is a multiple of GROUP, the number of elements that a thread takes at a time.

#include "common.cuh"

struct Group {
    float at[GROUP];
};

template <class T>
__device__ inline Group read_group(const T* first) {
    auto pack = load<GROUP>(first);
    Group group;
#pragma unroll
    for (int k = 0; k < GROUP; k++) group.at[k] = pack.at[k].get();
    return group;
}

template <class T>
__device__ inline void write_group(T* first, const Group& group) {
    Pack<T, GROUP> pack;
#pragma unroll
    for (int k = 0; k < GROUP; k++) pack.at[k].set(group.at[k]);
    store(first, pack);
}

// sum = x + scale * dropout(branch), and normed = layer_norm(sum). With no branch, sum is x itself.
// `statistics` (rows, 2) gets each row's mean and the inverse of its deviation.
template <class T, class Normed>
__global__ void add_norm(
    const Float32* x, const T* branch, float scale, Index seed, Index threshold, float gain,
    const Float32* weight, const Float32* bias, float epsilon, Index rows, Index width, Float32* sum,
    Normed* normed, float* statistics) {
    Index row = thread_row(), start = row * width;
    if (row >= rows) return;
    Dropout dropout(seed, threshold, gain, row);
    int first = threadIdx.x * GROUP, step = blockDim.x * GROUP;
    float total = 0.0f, squares = 0.0f;
    for (int unit = first; unit < width; unit += step) {
        Group own = read_group(x + start + unit);
        if (branch) {
            Group added = read_group(branch + start + unit);
#pragma unroll
            for (int k = 0; k < GROUP; k++) own.at[k] += scale * dropout.factor(unit + k) * added.at[k];
            write_group(sum + start + unit, own);
        }
#pragma unroll
        for (int k = 0; k < GROUP; k++) total += own.at[k];
    }
    float mean = row_sum(total) / width;
    for (int unit = first; unit < width; unit += step) {
        Group own = read_group(sum + start + unit);
#pragma unroll
        for (int k = 0; k < GROUP; k++) squares += (own.at[k] - mean) * (own.at[k] - mean);
    }
    float inverse = rsqrtf(row_sum(squares) / width + epsilon);
    for (int unit = first; unit < width; unit += step) {
        Group own = read_group(sum + start + unit);
        Group weights = read_group(weight + unit), biases = read_group(bias + unit);
#pragma unroll
        for (int k = 0; k < GROUP; k++)
            own.at[k] = (own.at[k] - mean) * inverse * weights.at[k] + biases.at[k];
        write_group(normed + start + unit, own);
    }
    if (!threadIdx.x) statistics[2 * row] = mean, statistics[2 * row + 1] = inverse;
}

// `grad_sum` is null if only `normed` was used, and `grad_branch` if there was no branch.
template <class T, class Normed>
__global__ void add_norm_gradient(
    const Float32* grad_sum, const Normed* grad_normed, const Float32* sum, const float* statistics,
    const Float32* weight, float scale, Index seed, Index threshold, float gain, Index rows,
    Index width, Float32* grad_x, T* grad_branch) {
    Index row = thread_row(), start = row * width;
    if (row >= rows) return;
    Dropout dropout(seed, threshold, gain, row);
    int first = threadIdx.x * GROUP, step = blockDim.x * GROUP;
    float mean = statistics[2 * row], inverse = statistics[2 * row + 1];
    float by_mean = 0.0f, by_deviation = 0.0f;
    for (int unit = first; unit < width; unit += step) {
        Group grad = read_group(grad_normed + start + unit), own = read_group(sum + start + unit);
        Group weights = read_group(weight + unit);
#pragma unroll
        for (int k = 0; k < GROUP; k++) {
            by_mean += grad.at[k] * weights.at[k];
            by_deviation += grad.at[k] * weights.at[k] * (own.at[k] - mean) * inverse;
        }
    }
    by_mean = row_sum(by_mean) / width, by_deviation = row_sum(by_deviation) / width;
    for (int unit = first; unit < width; unit += step) {
        Group grad = read_group(grad_normed + start + unit), own = read_group(sum + start + unit);
        Group weights = read_group(weight + unit);
        Group total = grad_sum ? read_group(grad_sum + start + unit) : Group{};
#pragma unroll
        for (int k = 0; k < GROUP; k++) {
            float standard = (own.at[k] - mean) * inverse;
            total.at[k] += inverse * (grad.at[k] * weights.at[k] - by_mean - standard * by_deviation);
        }
        write_group(grad_x + start + unit, total);
        if (!grad_branch) continue;
#pragma unroll
        for (int k = 0; k < GROUP; k++) total.at[k] *= scale * dropout.factor(unit + k);
        write_group(grad_branch + start + unit, total);
    }
}

// `partial` (tiles, 2, width) gets each tile's part of the gradients of the weight and the bias.
template <class Normed>
__global__ void norm_weight_gradient(
    const Normed* __restrict__ grad_normed, const float* __restrict__ sum,
    const float* __restrict__ statistics, Index rows, Index width, float* __restrict__ partial) {
    Index unit = thread_channel(), tile = blockIdx.x;
    if (unit >= width) return;
    float by_weight = 0.0f, by_bias = 0.0f;
    Index stop = min(rows, (tile + 1) * NORM_TILE);
#pragma unroll 8
    for (Index row = tile * NORM_TILE; row < stop; row++) {
        float grad = grad_normed[row * width + unit].get();
        by_weight += grad * (sum[row * width + unit] - statistics[2 * row]) * statistics[2 * row + 1];
        by_bias += grad;
    }
    partial[2 * tile * width + unit] = by_weight;
    partial[(2 * tile + 1) * width + unit] = by_bias;
}

// dropout(silu(x)), or with a `grad`, the gradient of x.
template <class T>
__global__ void silu_dropout(
    const T* x, const T* grad, Index seed, Index threshold, float gain, Index rows, Index width,
    T* result) {
    Index row = thread_row(), start = row * width;
    if (row >= rows) return;
    Dropout dropout(seed, threshold, gain, row);
    for (int unit = threadIdx.x * GROUP; unit < width; unit += blockDim.x * GROUP) {
        Group own = read_group(x + start + unit);
        Group grads = grad ? read_group(grad + start + unit) : Group{};
#pragma unroll
        for (int k = 0; k < GROUP; k++) {
            float value = grad ? grads.at[k] * silu_slope(own.at[k]) : silu(own.at[k]);
            own.at[k] = value * dropout.factor(unit + k);
        }
        write_group(result + start + unit, own);
    }
}
