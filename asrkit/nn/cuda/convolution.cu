// The convolution module between its linear layers. A thread has one channel of a tile of frames.
// Sums over the batch go to `partial`, one for each tile, so that they need no atomic additions.

#include "common.cuh"

// The thread's place in (B, frames, width), where no tile spans two utterances.
struct Tile {
    Index channel, first_row;  // the row of its utterance's first frame
    int start;

    __device__ Tile(Index frames) : channel(thread_channel()) {
        unsigned tiles = (frames + CONVOLUTION_TILE - 1) / CONVOLUTION_TILE;
        first_row = blockIdx.x / tiles * frames;
        start = blockIdx.x % tiles * CONVOLUTION_TILE;
    }
};

// One channel of one utterance of x (B, frames, 2 width), after the GLU, and zero in the padding.
template <class T>
struct Gated {
    const T* x;
    const bool* valid;
    Index frames, width;

    __device__ float at(int t) const {
        if (t < 0 || t >= frames) return 0.0f;
        return x[2 * width * t].get() * sigmoid(x[2 * width * t + width].get()) * valid[t];
    }
};

// A depthwise convolution of the GLU of x. Its kernel has `taps`, of which `before` look back.
template <class T>
__global__ void glu_depthwise(
    const T* __restrict__ x, const bool* __restrict__ valid, const float* __restrict__ weight,
    Index frames, Index width, Index taps, Index before, const float* __restrict__ bias,
    T* __restrict__ result) {
    constexpr int N = CONVOLUTION_TILE;
    Tile tile(frames);
    if (tile.channel >= width) return;
    Gated<T> gated{x + 2 * width * tile.first_row + tile.channel, valid + tile.first_row, frames, width};
    float window[N], sums[N];
#pragma unroll
    for (int n = 0; n < N; n++) {
        window[n] = gated.at(tile.start - before + n);
        sums[n] = bias ? bias[tile.channel] : 0.0f;
    }
    for (int tap = 0; tap < taps; tap++) {
        float factor = weight[tile.channel * taps + tap], next = gated.at(tile.start - before + N + tap);
#pragma unroll
        for (int n = 0; n < N; n++) {
            sums[n] += factor * window[n];
            window[n] = n + 1 < N ? window[n + 1] : next;
        }
    }
    result += (tile.first_row + tile.start) * width + tile.channel;
#pragma unroll
    for (int n = 0; n < N; n++)
        if (tile.start + n < frames) result[n * width].set(sums[n]);
}

// `partial` is (tiles, taps + 1, width): the gradients of the taps, then that of the bias.
template <class T>
__global__ void glu_depthwise_gradient(
    const T* __restrict__ x, const bool* __restrict__ valid, const float* __restrict__ weight,
    Index frames, Index width, Index taps, Index before, const T* __restrict__ grad,
    T* __restrict__ grad_x, float* __restrict__ partial) {
    constexpr int N = CONVOLUTION_TILE;
    Tile tile(frames);
    if (tile.channel >= width) return;
    Index offset = 2 * width * tile.first_row + tile.channel;
    Gated<T> gated{x + offset, valid + tile.first_row, frames, width};
    grad += width * tile.first_row + tile.channel;
    partial += blockIdx.x * (taps + 1) * width + tile.channel;
    auto grad_at = [&](int t) { return t >= 0 && t < frames ? grad[width * t].get() : 0.0f; };

    // Through a tap, input frame t reaches output frame t + before - tap.
    float inputs[N], window[N], sums[N] = {}, by_bias = 0.0f;
#pragma unroll
    for (int n = 0; n < N; n++) {
        inputs[n] = gated.at(tile.start + n);
        window[n] = grad_at(tile.start + before + n);
        by_bias += grad_at(tile.start + n);
    }
    partial[taps * width] = by_bias;
    for (int tap = 0; tap < taps; tap++) {
        float factor = weight[tile.channel * taps + tap], by_tap = 0.0f;
        float next = grad_at(tile.start + before - tap - 1);
#pragma unroll
        for (int n = N - 1; n >= 0; n--) {
            sums[n] += factor * window[n];
            by_tap += inputs[n] * window[n];
            window[n] = n ? window[n - 1] : next;
        }
        partial[tap * width] = by_tap;
    }
#pragma unroll
    for (int n = 0; n < N; n++) {
        if (tile.start + n >= frames) continue;
        Index value = offset + 2 * width * (tile.start + n);
        float gate = sigmoid(x[value + width].get());
        grad_x[value].set(sums[n] * gate * gated.valid[tile.start + n]);
        grad_x[value + width].set(sums[n] * inputs[n] * (1.0f - gate));
    }
}

// Batch norm, whose tiles are of the batch's rows, one utterance after another.

__device__ inline Index first_row() { return (Index)blockIdx.x * BATCH_NORM_TILE; }
__device__ inline Index last_row(Index rows) { return min(rows, first_row() + BATCH_NORM_TILE) - 1; }

// `partial` (tiles, 3, width) gets the sums of the powers 0, 1 and 2 over the valid frames. They are
// of the differences from the first frame, so that the variance does not cancel out.
template <class T>
__global__ void batch_moments(
    const T* __restrict__ x, const bool* __restrict__ valid, Index rows, Index width,
    float* __restrict__ partial) {
    Index channel = thread_channel();
    if (channel >= width) return;
    float origin = x[channel].get(), sums[3] = {};
#pragma unroll 8
    for (Index row = first_row(); row <= last_row(rows); row++) {
        float difference = (x[row * width + channel].get() - origin) * valid[row];
        sums[0] += valid[row], sums[1] += difference, sums[2] += difference * difference;
    }
    for (int power = 0; power < 3; power++)
        partial[((Index)blockIdx.x * 3 + power) * width + channel] = sums[power];
}

// With no `moments`, it uses the running statistics. `statistics` (3, width) gets the mean, the inverse
// of the deviation, and each valid frame's weight in them.
template <class T>
__global__ void batch_norm_silu(
    const T* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    Index rows, Index width, const float* __restrict__ moments, float* running_mean,
    float* running_variance, float momentum, float epsilon, float* __restrict__ statistics,
    T* __restrict__ result) {
    Index channel = thread_channel();
    if (channel >= width) return;
    float mean, variance, frame_weight = 0.0f;
    if (moments) {
        float count = moments[channel];
        frame_weight = 1.0f / fmaxf(count, 1.0f);
        float shift = moments[width + channel] * frame_weight;
        mean = count ? x[channel].get() + shift : 0.0f;
        variance = fabsf(moments[2 * width + channel] * frame_weight - shift * shift);
        if (!blockIdx.x && count > 1.0f) {
            float unbiased = variance * count / (count - 1.0f);
            running_mean[channel] += momentum * (mean - running_mean[channel]);
            running_variance[channel] += momentum * (unbiased - running_variance[channel]);
        }
    } else {
        mean = running_mean[channel], variance = running_variance[channel];
    }
    float inverse = rsqrtf(variance + epsilon), scale = inverse * weight[channel];
    if (!blockIdx.x) {
        statistics[channel] = mean;
        statistics[width + channel] = inverse;
        statistics[2 * width + channel] = frame_weight;
    }
#pragma unroll 8
    for (Index row = first_row(); row <= last_row(rows); row++)
        result[row * width + channel].set(
            silu((x[row * width + channel].get() - mean) * scale + bias[channel]));
}

// The backward pass takes two launches. The first has no `sums`, and gives `partial` (tiles, 2, width),
// the gradients of the weight and the bias. The second has their sums, and gives `grad_x`.
template <class T>
__global__ void batch_norm_silu_gradient(
    const T* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    Index rows, Index width, const bool* __restrict__ valid, const float* __restrict__ statistics,
    const T* __restrict__ grad, const float* __restrict__ sums, float* __restrict__ partial,
    T* __restrict__ grad_x) {
    Index channel = thread_channel();
    if (channel >= width) return;
    float mean = statistics[channel], inverse = statistics[width + channel];
    float frame_weight = statistics[2 * width + channel];
    float by_weight = sums ? sums[channel] : 0.0f, by_bias = sums ? sums[width + channel] : 0.0f;
#pragma unroll 8
    for (Index row = first_row(); row <= last_row(rows); row++) {
        Index index = row * width + channel;
        float standard = (x[index].get() - mean) * inverse;
        float own = grad[index].get() * silu_slope(standard * weight[channel] + bias[channel]);
        if (sums) {
            float by_statistics = valid[row] * frame_weight * (by_bias + standard * by_weight);
            grad_x[index].set(weight[channel] * inverse * (own - by_statistics));
        } else {
            by_weight += own * standard, by_bias += own;
        }
    }
    if (sums) return;
    partial[(Index)blockIdx.x * 2 * width + channel] = by_weight;
    partial[((Index)blockIdx.x * 2 + 1) * width + channel] = by_bias;
}
