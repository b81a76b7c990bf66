// Runs the calls on its input, whose tensors lie in the file it is given, and answers each status.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#include "calls.h"

backend *splitserve_backend(const char *name);
int splitserve_run(backend *run, const struct call *calls, i64 count, int threads);

int main(int count, char **arguments) {
    const int file = open(arguments[count - 1], O_RDWR);
    if (mmap((void *)BASE, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != (void *)BASE)
        return 1;
    for (struct call call; fread(&call, sizeof call, 1, stdin); fflush(stdout))
        putchar(splitserve_run(splitserve_backend("portable"), &call, 1, 2));
    return 0;
}
