// Replay the launches that `RecordingLauncher` wrote, from standard input, and print their number.
// A sanitizer can watch this program without the cost of Python and torch. Each tensor is a heap
// block of its exact size, so AddressSanitizer sees an overrun by one element.
#include <stdio.h>

#include "library.cpp"

int main() {
    char name[64];
    Extent grid, block;
    int count, launches = 0;
    while (scanf("%63s %u %u %u %u %d", name, &grid.x, &grid.y, &block.x, &block.y, &count) == 6) {
        void *data[32], *arguments[32];
        for (int i = 0; i < count; i++) {
            int is_tensor;
            size_t size;
            if (scanf("%d %zu:", &is_tensor, &size) != 2) return 1;
            data[i] = malloc(size);
            if (fread(data[i], 1, size, stdin) != size) return 1;
            arguments[i] = is_tensor ? &data[i] : data[i];
        }
        launches += launch_kernel(name, grid, block, arguments, false);
        for (int i = 0; i < count; i++) free(data[i]);
    }
    printf("%d\n", launches);
}
