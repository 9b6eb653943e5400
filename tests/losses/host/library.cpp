// build.py defines SOURCE, the path of kernels.cu, and KERNELS, an ENTRY for each of them.
#include <functional>

#include "cuda_on_threads.h"
#include SOURCE

struct Entry {
    void* address;
    std::function<bool(Extent, Extent, void**)> launch;
};

#define ENTRY(kernel)                                                        \
    {(void*)&kernel, [](Extent grid, Extent block, void** arguments) {       \
         return launch(&kernel, grid, block, arguments);                     \
     }},

static const Entry entries[] = {KERNELS};

extern "C" bool launch_kernel(int number, Extent grid, Extent block, void** arguments) {
    return entries[number].launch(grid, block, arguments);
}

#ifdef AS_DRIVER
#include "driver.h"
#endif
