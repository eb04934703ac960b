/* The floor of every large copy: memcpy, on as many threads as rlshm uses. */
#include <stddef.h>
#include <string.h>

void copy_on_threads(char *target, const char *source, size_t bytes, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int part = 0; part < threads; part++) {
        size_t begin = bytes * part / threads;
        size_t end = bytes * (part + 1) / threads;
        memcpy(target + begin, source + begin, end - begin);
    }
}
