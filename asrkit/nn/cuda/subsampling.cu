// A subsampling stage's depthwise convolution (3 x 3, stride 2, padding 1), with the ReLU and the mask
// before it. For the second stage, the first convolution is computed on the way too, in both passes,
// so that its output, the model's largest tensor by far, is never stored.
//
// A thread has one channel of SUBSAMPLING_TILE output frames. `taps` (10 or 20, channels) holds the
// depthwise kernel and its bias, and then the first convolution's.

#include "common.cuh"

// A kernel and its bias, or their gradients.
struct Filter {
    float at[3][3] = {}, bias = 0.0f;

    __device__ void read(const float* taps, Index channels) {
#pragma unroll
        for (int n = 0; n < 9; n++) at[n / 3][n % 3] = taps[n * channels];
        bias = taps[9 * channels];
    }
    __device__ void write(float* taps, Index channels) const {
#pragma unroll
        for (int n = 0; n < 9; n++) taps[n * channels] = at[n / 3][n % 3];
        taps[9 * channels] = bias;
    }
};

// The sizes of the depthwise convolution's input, and the thread's place in its output.
struct Stage {
    int frames, bands, output_frames, output_bands, length, start, stop;
    Index channels, channel, utterance;

    __device__ Stage(Index frames, Index bands, Index channels, const Index* lengths)
        : frames(frames), bands(bands), output_frames((frames + 1) / 2), output_bands((bands + 1) / 2),
          channels(channels), channel(thread_channel()) {
        unsigned tiles = (output_frames + SUBSAMPLING_TILE - 1) / SUBSAMPLING_TILE;
        utterance = blockIdx.x / tiles, start = blockIdx.x % tiles * SUBSAMPLING_TILE;
        stop = min(start + SUBSAMPLING_TILE, output_frames);
        length = min(lengths[utterance], frames);
    }
    __device__ bool is_valid(int t, int f) const { return t >= 0 && t < length && f < bands; }
    __device__ Index input(int t, int f) const {
        return ((utterance * frames + t) * bands + f) * channels + channel;
    }
    __device__ Index output(int t, int f) const {
        return ((utterance * output_frames + t) * output_bands + f) * channels + channel;
    }
};

// The two kinds of input. `at` gives a pixel before the ReLU, and `backward` takes its gradient.

template <class T>
struct StoredInput {  // (B, frames, bands, channels)
    const T* pixels;
    T* grad;

    __device__ float at(const Stage& stage, int t, int f) const {
        return stage.is_valid(t, f) ? pixels[stage.input(t, f)].get() : 0.0f;
    }
    __device__ void backward(const Stage& stage, int t, int f, float own) {
        if (t < stage.frames && f < stage.bands) grad[stage.input(t, f)].set(own);
    }
};

// The features are (B, 4 output_frames + 3, 4 output_bands + 1), padded so that no read needs a test.
// A warp reads the same ones.
struct FirstConvolution {
    const float* features;
    int width;
    Filter filter, grad;

    __device__ FirstConvolution(const Stage& stage, const float* all, const float* taps)
        : width(4 * stage.output_bands + 1) {
        features = all + stage.utterance * (4 * stage.output_frames + 3) * width;
        filter.read(taps + 10 * stage.channels + stage.channel, stage.channels);
    }
    __device__ float feature(int t, int f, int n) const {
        return features[(Index)(2 * t + 2 + n / 3) * width + 2 * f + n % 3];
    }
    __device__ float at(const Stage& stage, int t, int f) const {
        float sum = filter.bias;
#pragma unroll
        for (int n = 0; n < 9; n++) sum += filter.at[n / 3][n % 3] * feature(t, f, n);
        return sum * stage.is_valid(t, f);
    }
    __device__ void backward(const Stage&, int t, int f, float own) {
#pragma unroll
        for (int n = 0; n < 9; n++) grad.at[n / 3][n % 3] += own * feature(t, f, n);
        grad.bias += own;
    }
};

__device__ inline float relu(float x) { return x < 0.0f ? 0.0f : x; }  // fmaxf would hide a NaN

template <class Input, class T>
__device__ inline void convolve(const Stage& stage, const Input& input, const float* taps, T* result) {
    Filter filter;
    filter.read(taps + stage.channel, stage.channels);
    for (int t = stage.start; t < stage.stop; t++) {
        float left[3] = {};  // the window's first column is the last one of the window before
        for (int f = 0; f < stage.output_bands; f++) {
            float sum = filter.bias;
#pragma unroll
            for (int i = 0; i < 3; i++) {
                float middle = relu(input.at(stage, 2 * t + i - 1, 2 * f));
                float right = relu(input.at(stage, 2 * t + i - 1, 2 * f + 1));
                sum += filter.at[i][0] * left[i] + filter.at[i][1] * middle + filter.at[i][2] * right;
                left[i] = right;
            }
            result[stage.output(t, f)].set(sum);
        }
    }
}

// Returns the filter's gradient. Input pixel (2 t + i, 2 f + j), for i and j of 0 or 1, reaches the
// outputs from (t, f) to (t + i, f + j).
template <class Input, class T>
__device__ inline Filter convolve_backward(
    const Stage& stage, Input& input, const float* taps, const T* grad) {
    Filter filter, grad_filter;
    filter.read(taps + stage.channel, stage.channels);
    for (int t = stage.start; t < stage.stop; t++) {
        auto grad_at = [&](int down, int f) {
            bool exists = t + down < stage.output_frames && f < stage.output_bands;
            return exists ? grad[stage.output(t + down, f)].get() : 0.0f;
        };
        float grads[2][2] = {{0.0f, grad_at(0, 0)}, {0.0f, grad_at(1, 0)}};
        for (int f = 0; f < stage.output_bands; f++) {
#pragma unroll
            for (int down = 0; down < 2; down++)
                grads[down][0] = grads[down][1], grads[down][1] = grad_at(down, f + 1);
            grad_filter.bias += grads[0][0];
#pragma unroll
            for (int pixel = 0; pixel < 4; pixel++) {
                int i = pixel / 2, j = pixel % 2;
                float value = relu(input.at(stage, 2 * t + i, 2 * f + j)), own = 0.0f;
#pragma unroll
                for (int output = 0; output < 4; output++) {
                    int down = output / 2, across = output % 2;
                    if (down > i || across > j) continue;
                    int row = 1 + i - 2 * down, column = 1 + j - 2 * across;
                    own += filter.at[row][column] * grads[down][across];
                    grad_filter.at[row][column] += value * grads[down][across];
                }
                input.backward(stage, 2 * t + i, 2 * f + j, value > 0.0f ? own : 0.0f);
            }
        }
    }
    return grad_filter;
}

template <class T>
__global__ void first_two_stages(
    const float* __restrict__ features, const Index* __restrict__ lengths,
    const float* __restrict__ taps, Index frames, Index bands, Index channels, T* __restrict__ result) {
    Stage stage(frames, bands, channels, lengths);
    if (stage.channel < channels) convolve(stage, FirstConvolution(stage, features, taps), taps, result);
}

template <class T>
__global__ void later_stage(
    const T* __restrict__ pixels, const Index* __restrict__ lengths, const float* __restrict__ taps,
    Index frames, Index bands, Index channels, T* __restrict__ result) {
    Stage stage(frames, bands, channels, lengths);
    if (stage.channel < channels) convolve(stage, StoredInput<T>{pixels, nullptr}, taps, result);
}

// `partial` gets each tile's part of the gradient of `taps`.

template <class T>
__global__ void first_two_stages_gradient(
    const float* __restrict__ features, const Index* __restrict__ lengths,
    const float* __restrict__ taps, Index frames, Index bands, Index channels,
    const T* __restrict__ grad, float* __restrict__ partial) {
    Stage stage(frames, bands, channels, lengths);
    if (stage.channel >= channels) return;
    FirstConvolution first(stage, features, taps);
    partial += (Index)blockIdx.x * 20 * channels + stage.channel;
    convolve_backward(stage, first, taps, grad).write(partial, channels);
    first.grad.write(partial + 10 * channels, channels);
}

template <class T>
__global__ void later_stage_gradient(
    const T* __restrict__ pixels, const Index* __restrict__ lengths, const float* __restrict__ taps,
    Index frames, Index bands, Index channels, const T* __restrict__ grad,
    float* __restrict__ partial, T* __restrict__ grad_pixels) {
    Stage stage(frames, bands, channels, lengths);
    if (stage.channel >= channels) return;
    StoredInput<T> input{pixels, grad_pixels};
    partial += (Index)blockIdx.x * 10 * channels + stage.channel;
    convolve_backward(stage, input, taps, grad).write(partial, channels);
}
