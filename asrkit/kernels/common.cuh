// What asrkit's kernels share. It includes no header, so NVRTC needs no toolkit.
//
// nvrtc.py defines the constants that it shares with Python. Every integer argument and every offset
// has 64 bits.
#pragma once

typedef long long Index;

constexpr float LOWEST = -3.402823466e38f;
constexpr unsigned FULL_MASK = 0xFFFFFFFFu;

__device__ inline double minus_infinity() { return -(double)__uint_as_float(0x7F800000u); }
__device__ inline double not_a_number() { return (double)__uint_as_float(0x7FC00000u); }

// Number formats

struct Float32 {
    float value;
    __device__ float get() const { return value; }
    __device__ void set(float x) { value = x; }
};

struct BFloat16 {
    unsigned short bits;
    __device__ float get() const { return __uint_as_float((unsigned)bits << 16); }
    __device__ void set(float x) {
        unsigned wide = __float_as_uint(x);
        bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;  // ties to even
    }
};

#ifdef __CUDA_ARCH__
struct Float16 {
    unsigned short bits;
    __device__ float get() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
    __device__ void set(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};
#endif

// What a thread loads or stores with one instruction. Every row starts on such a boundary.
template <class T, int N = PACK_BYTES / sizeof(T)>
struct alignas(PACK_BYTES) Pack {
    static constexpr int size = N;
    T at[N];
};

// This copies whole vectors. Otherwise the compiler loads each element only where it is used.
template <int N, class T>
__device__ inline Pack<T, N> load(const T* first) {
    Pack<T, N> pack;
    for (int part = 0; part < sizeof(pack) / PACK_BYTES; part++) {
        uint4 bits = __ldca((const uint4*)first + part);
        memcpy((uint4*)&pack + part, &bits, PACK_BYTES);
    }
    return pack;
}

template <class T, int N>
__device__ inline void store(T* first, const Pack<T, N>& pack) {
    for (int part = 0; part < sizeof(pack) / PACK_BYTES; part++) {
        uint4 bits;
        memcpy(&bits, (const uint4*)&pack + part, PACK_BYTES);
        __stwb((uint4*)first + part, bits);
    }
}

// dropout.py defines the mask.

__device__ inline unsigned mix(unsigned bits) {
    bits = (bits ^ bits >> 16) * MIX_FIRST;
    bits = (bits ^ bits >> 13) * MIX_SECOND;
    return bits ^ bits >> 16;
}

struct Dropout {
    unsigned key, threshold;
    float gain;

    __device__ Dropout(Index seed, Index threshold, float gain, int row, int state = 0)
        : key(threshold ? mix(mix(seed + row) + state) : 0), threshold(threshold), gain(gain) {}

    __device__ float factor(int unit) const {
        if (!threshold) return 1.0f;
        return mix(key + (unsigned)unit * UNIT_STRIDE) >> 8 >= threshold ? gain : 0.0f;
    }
};

__device__ inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float silu_slope(float x) {
    float gate = sigmoid(x);
    return gate * (1.0f + x * (1.0f - gate));
}

// In a kernel by rows, threadIdx.y picks a row, and the blockDim.x threads that share it are at most
// a warp. In one by channels, a thread has one channel of the frames that blockIdx.x picks.

__device__ inline Index thread_row() { return (Index)blockIdx.x * blockDim.y + threadIdx.y; }
__device__ inline Index thread_channel() { return (Index)blockIdx.y * blockDim.x + threadIdx.x; }

__device__ inline float row_sum(float own) {
    for (int distance = blockDim.x / 2; distance; distance /= 2)
        own += __shfl_xor_sync(FULL_MASK, own, distance);
    return own;
}

// An online log-sum-exp, so that one pass finds both the maximum and the sum.
struct LogSumExp {
    float peak = LOWEST, sum = 0.0f;  // a finite peak, so that masked classes make no NaN

    __device__ void raise_to(float other_peak) {
        float higher = fmaxf(peak, other_peak);
        sum *= __expf(peak - higher);
        peak = higher;
    }
    __device__ void add(float x) { sum += __expf(x - peak); }
    __device__ float log_probability(float x) const { return x - peak - logf(sum); }
    __device__ void merge_row() {  // with the other threads of this one's row
        for (int distance = blockDim.x / 2; distance; distance /= 2) {
            raise_to(__shfl_xor_sync(FULL_MASK, peak, distance));
            sum += __shfl_xor_sync(FULL_MASK, sum, distance);
        }
    }
};
