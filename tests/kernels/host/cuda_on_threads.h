// As much of CUDA as the kernels use, on the CPU's threads.
//
// A block is a set of std::threads, and nothing orders them but the barriers that the kernel asks
// for. Two blocks run at a time, so ThreadSanitizer sees races between blocks too. Warps are not in
// lockstep, there is no shared memory, and fast approximations such as __expf are exact.
#pragma once

#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>
#include <bit>
#include <deque>
#include <functional>
#include <thread>
#include <utility>

#define __global__
#define __device__
#define __expf expf

inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline long long min(long long a, long long b) { return a < b ? a : b; }

struct Extent {
    unsigned x, y;
};

struct Barrier {  // std::barrier spins first, which is slow with far more threads than cores
    pthread_barrier_t barrier;
    explicit Barrier(unsigned count) { pthread_barrier_init(&barrier, nullptr, count); }
    ~Barrier() { pthread_barrier_destroy(&barrier); }
    void arrive_and_wait() { pthread_barrier_wait(&barrier); }
};

struct Warp {
    Barrier barrier{32};
    float slots[2][32];  // used in turn, so that one barrier a shuffle is enough
};

struct Block {
    Barrier barrier;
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

// Threads are kept between launches, since starting one costs far more than most kernels do. Each
// has its own two semaphores: a shared one would order the threads, and hide their races.
struct Worker {
    const std::function<void(unsigned)>* job;
    sem_t started, finished;

    explicit Worker(unsigned index) {
        sem_init(&started, 0, 0), sem_init(&finished, 0, 0);
        std::thread([this, index] {
            for (;;) wait(started), (*job)(index), sem_post(&finished);
        }).detach();
    }
    static void wait(sem_t& semaphore) {
        while (sem_wait(&semaphore)) continue;  // a signal interrupted it
    }
};

static Worker* workers[2 * 1024];
static int forget_on_fork = pthread_atfork(nullptr, nullptr, [] { memset(workers, 0, sizeof workers); });

static void run_on_workers(unsigned count, const std::function<void(unsigned)>& job) {
    for (unsigned index = 0; index < count; index++) {
        if (!workers[index]) workers[index] = new Worker(index);
        workers[index]->job = &job;
        sem_post(&workers[index]->started);
    }
    for (unsigned index = 0; index < count; index++) Worker::wait(workers[index]->finished);
}

// As the driver does, read each argument at its parameter's size.
struct Call {
    void (*run)(void*, void**);
    void *kernel, **arguments;
};

template <class... Parameters>
Call bound(void (*kernel)(Parameters...), void** arguments) {
    auto run = [](void* address, void** arguments) {
        [&]<std::size_t... I>(std::index_sequence<I...>) {
            ((decltype(kernel))address)(*static_cast<Parameters*>(arguments[I])...);
        }(std::index_sequence_for<Parameters...>{});
    };
    return {run, (void*)kernel, arguments};
}

// It refuses what no GPU takes. A `serial` launch, which suits no kernel that has a barrier or a
// shuffle to wait at, runs each thread to its end in turn.
static bool launch(Extent grid, Extent block, bool serial, Call call) {
    unsigned threads = block.x * block.y;
    unsigned long long blocks = (unsigned long long)grid.x * grid.y;
    if (!blocks || grid.x >> 31 || grid.y > 65535 || !threads || threads > 1024 || threads % 32)
        return false;

    auto run = [&](unsigned long long index, unsigned number) {
        gridDim = grid, blockDim = block, own_number = number;
        blockIdx = {unsigned(index % grid.x), unsigned(index / grid.x)};
        threadIdx = {number % block.x, number / block.x};
        call.run(call.kernel, call.arguments);
    };
    if (serial) {
        for (auto index = 0ull; index < blocks; index++)
            for (unsigned number = 0; number < threads; number++) run(index, number);
        return true;
    }
    Block residents[2] = {Block(threads), Block(threads)};
    run_on_workers(blocks > 1 ? 2 * threads : threads, [&](unsigned worker) {
        own_block = &residents[worker / threads], shuffles = 0;
        for (auto index = worker / threads + 0ull; index < blocks; index += 2) run(index, worker % threads);
    });
    return true;
}
