// As much of CUDA as kernels.cu uses, on the CPU's threads.
//
// A block is a set of std::threads, and nothing orders them but the barriers that the kernel asks
// for. Two blocks run at a time, so ThreadSanitizer sees races between blocks too. Warps are not in
// lockstep, there is no shared memory, and fast approximations such as __expf are exact.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>
#include <barrier>
#include <bit>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __expf expf

struct Extent {
    unsigned x, y;
};

struct Warp {
    std::barrier<> barrier{32};
    float slots[2][32];  // used in turn, so that one barrier a shuffle is enough
};

struct Block {
    std::barrier<> barrier;
    std::deque<Warp> warps;
    explicit Block(unsigned threads) : barrier(threads), warps(threads / 32) {}
};

inline thread_local Extent threadIdx, blockIdx, blockDim, gridDim;
inline thread_local Block* own_block;
inline thread_local unsigned own_number, shuffles;

inline void __syncthreads() { own_block->barrier.arrive_and_wait(); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
    Warp& warp = own_block->warps[own_number / 32];
    float* slots = warp.slots[shuffles++ % 2];
    slots[own_number % 32] = value;
    warp.barrier.arrive_and_wait();
    return slots[(own_number % 32) ^ distance];
}

inline void atomicAdd(float* total, float value) {
    std::atomic_ref<float>(*total).fetch_add(value, std::memory_order_relaxed);
}

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline uint4* aligned(const uint4* address) {  // a GPU faults on any other
    if ((uintptr_t)address % 16) abort();
    return (uint4*)address;
}
inline uint4 __ldca(const uint4* address) { return *aligned(address); }
inline void __stwb(uint4* address, uint4 value) { *aligned(address) = value; }

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

struct Float16 {  // the GPU's conversions are two PTX instructions
    _Float16 value;
    float get() const { return value; }
    void set(float x) { value = x; }
};

// As the driver does: refuse what no GPU takes, and read each argument at its parameter's size.
template <class... Parameters>
bool launch(void (*kernel)(Parameters...), Extent grid, Extent block, void** arguments) {
    unsigned threads = block.x * block.y;
    unsigned long long blocks = (unsigned long long)grid.x * grid.y;
    if (!blocks || grid.x >> 31 || grid.y > 65535 || !threads || threads > 1024 || threads % 32)
        return false;

    auto run = [&](Block* resident, unsigned first_block, unsigned number) {
        gridDim = grid, blockDim = block, own_block = resident, own_number = number;
        threadIdx = {number % block.x, number / block.x};
        for (auto index = first_block + 0ull; index < blocks; index += 2) {
            blockIdx = {unsigned(index % grid.x), unsigned(index / grid.x)};
            [&]<std::size_t... I>(std::index_sequence<I...>) {
                kernel(*static_cast<Parameters*>(arguments[I])...);
            }(std::index_sequence_for<Parameters...>{});
        }
    };
    std::deque<Block> residents;
    std::vector<std::jthread> running;
    for (unsigned first_block = 0; first_block < 2 && first_block < blocks; first_block++) {
        Block* resident = &residents.emplace_back(threads);
        for (unsigned number = 0; number < threads; number++)
            running.emplace_back(run, resident, first_block, number);
    }
    return true;
}
