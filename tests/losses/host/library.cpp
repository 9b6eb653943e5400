// build.py defines SOURCE, the path of kernels.cu, and KERNELS, an ENTRY for each of them.
#include "cuda_on_threads.h"
#include SOURCE

struct Entry {
    const char* name;
    void* address;
    bool (*launch)(Extent, Extent, void**);
};

#define ENTRY(kernel)                                                           \
    {#kernel, (void*)&kernel, [](Extent grid, Extent block, void** arguments) { \
         return launch(&kernel, grid, block, arguments);                        \
     }},

static const Entry entries[] = {KERNELS};

extern "C" bool launch_kernel(int number, Extent grid, Extent block, void** arguments) {
    return entries[number].launch(grid, block, arguments);
}

#ifdef AS_DRIVER
#include "driver.h"
#endif
