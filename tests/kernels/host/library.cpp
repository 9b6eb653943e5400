// build.py defines SOURCES, a file that includes the .cu files, and KERNELS, an ENTRY for each kernel.
#include "cuda_on_threads.h"
#include SOURCES

struct Entry {
    const char* name;
    void* address;
    bool (*launch)(Extent, Extent, void**, bool);
};

#define ENTRY(...)                                                                            \
    {#__VA_ARGS__, (void*)&__VA_ARGS__, [](Extent grid, Extent block, void** all, bool serial) { \
         return launch(grid, block, serial, bound(&__VA_ARGS__, all));                         \
     }},

static const Entry entries[] = {KERNELS};

extern "C" bool launch_kernel(const char* name, Extent grid, Extent block, void** arguments, bool serial) {
    for (const Entry& entry : entries)
        if (!strcmp(entry.name, name)) return entry.launch(grid, block, arguments, serial);
    return false;
}

#ifdef AS_DRIVER
#include "driver.h"
#endif
