#include "cpu_caches.h"

#include <stdio.h>
#include <unistd.h>

enum { LEAST_L2 = 256 << 10, USUAL_L2 = 512 << 10, MOST_L2 = 2 << 20 };

i64 l2_bytes;

// The number that a cache's file begins with, or 0.
static i64 listed(int cache, const char *field) {
    char path[80];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", cache, field);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int number;
    if (fscanf(file, "%d", &number) != 1) number = 0;
    fclose(file);
    return number;
}

// Linux knows it on arm64 too, and glibc also in a sandbox without /sys. A larger one than a core
// has to itself is shared by a cluster, or made up by a hypervisor.
i64 reported_l2(void) {
    i64 bytes = 0;
    for (int cache = 0; !bytes && listed(cache, "level"); cache++)
        if (listed(cache, "level") == 2) bytes = listed(cache, "size") * 1024;
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (!bytes) bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return bytes > 0 ? MIN(MAX(bytes, LEAST_L2), MOST_L2) : USUAL_L2;
}

__attribute__((constructor)) static void assume_reported_l2(void) { l2_bytes = reported_l2(); }
