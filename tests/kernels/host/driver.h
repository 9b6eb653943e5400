// A stand-in for libcuda.so.1, so that NVIDIA's real bindings can be called without a GPU. It takes
// a real cubin, but runs the CPU's build of the kernel that has the same symbol.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    LAUNCH_OUT_OF_RESOURCES = 701,
};

static char primary_context, loaded_module;
static thread_local std::vector<void*> contexts;

static bool in_context() { return !contexts.empty() && contexts.back() == &primary_context; }

static Status init(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }
static Status get_device(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
static Status retain(void** context, int) { return *context = &primary_context, SUCCESS; }
static Status push(void* context) { return contexts.push_back(context), SUCCESS; }

static Status pop(void** context) {
    if (contexts.empty()) return INVALID_CONTEXT;
    *context = contexts.back();
    return contexts.pop_back(), SUCCESS;
}

static Status load_module(void** module, const char* image) {
    if (!in_context()) return INVALID_CONTEXT;
    if (std::memcmp(image, "\177ELF", 4)) return INVALID_IMAGE;
    return *module = &loaded_module, SUCCESS;
}

static Status get_function(const Entry** function, void* module, const char* symbol) {
    if (module != &loaded_module) return INVALID_HANDLE;
    void* address = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol);
    for (const Entry& entry : entries)
        if (entry.address == address) return *function = &entry, SUCCESS;
    return NOT_FOUND;
}

static Status launch_function(
    const Entry* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, void* stream, void** arguments, void** extra) {
    if (!in_context()) return INVALID_CONTEXT;
    if (stream != (void*)std::atol(std::getenv("STAND_IN_STREAM"))) return INVALID_HANDLE;
    if (std::getenv("STAND_IN_REFUSES_LAUNCHES")) return LAUNCH_OUT_OF_RESOURCES;
    if (grid_z != 1 || block_z != 1 || shared || extra) return INVALID_VALUE;
    bool is_launched = function->launch({grid_x, grid_y}, {block_x, block_y}, arguments, false);
    return is_launched ? SUCCESS : INVALID_VALUE;
}

// The bindings find every other function through this one.
extern "C" Status cuGetProcAddress_v2(const char* name, void** function, int, Index, int* found) {
    static const std::map<std::string, void*> functions = {
        {"cuInit", (void*)init},
        {"cuDeviceGet", (void*)get_device},
        {"cuDevicePrimaryCtxRetain", (void*)retain},
        {"cuCtxPushCurrent", (void*)push},
        {"cuCtxPopCurrent", (void*)pop},
        {"cuModuleLoadData", (void*)load_module},
        {"cuModuleGetFunction", (void*)get_function},
        {"cuLaunchKernel", (void*)launch_function},
    };
    *function = functions.contains(name) ? functions.at(name) : nullptr;
    if (found) *found = !*function;
    return SUCCESS;
}
