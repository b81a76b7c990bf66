// The functions that Python calls.
#include <string.h>

#include "calls.h"
#include "cpu_caches.h"
#include "extensions.h"
#include "pool.h"

#define EXPORT __attribute__((visibility("default")))

#ifdef SOURCE_DIGEST
EXPORT const char splitserve_source[] = SOURCE_DIGEST; // `Library.installed` looks for it
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#if defined(HAVE_AVX512BF16) && !defined(EMULATED)
#include <sys/syscall.h>
#include <unistd.h>

// Linux gives a process the tile registers only if it asks.
static bool enable_amx(void) {
    enum { BF16_AND_TILES = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & BF16_AND_TILES) == BF16_AND_TILES &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#endif

#ifdef HAVE_AVX512
static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq");
}
#endif

// The kernels for an instruction set, or NULL if this build or this CPU lacks it.
EXPORT backend *splitserve_backend(const char *name) {
#ifdef HAVE_AVX512BF16
    if (!strcmp(name, "amx") && splitserve_backend("avx512bf16") && enable_amx()) return run_amx;
    if (!strcmp(name, "avx512bf16") && has_avx512() && __builtin_cpu_supports("avx512bf16"))
        return run_avx512bf16;
#endif
#ifdef HAVE_AVX512
    if (!strcmp(name, "avx512") && has_avx512()) return run_avx512;
#endif
#ifdef HAVE_AVX2
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return run_avx2;
#endif
    return strcmp(name, "portable") ? NULL : run_portable;
}

// Whether its bfloat16 KV cache should lie in pairs. Not with AMX: Intel's cores multiply pairs no
// faster than floats.
EXPORT bool splitserve_attends_in_pairs(backend *run) {
#ifdef HAVE_AVX512BF16
    return run == run_avx512bf16;
#else
    return (void)run, false;
#endif
}

atomic_uint extensions;

// Each serves only a backend whose registers the system is known to save.
static unsigned supported_extensions(void) {
    unsigned found = 0;
#if defined(EMULATED)
    found = AVX512_VNNI | AMX_INT8;
#elif defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return 0;
    if (ecx & 1 << 11) found |= AVX512_VNNI;
    if (edx & 1 << 25) found |= AMX_INT8;
    if (eax && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4) found |= AVX_VNNI;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found |= NEON_DOT;
#endif
    return found;
}

// Uses those of `wanted` that this CPU has, and returns them.
EXPORT unsigned splitserve_use_extensions(unsigned wanted) {
    return extensions = wanted & supported_extensions();
}

__attribute__((constructor)) static void use_all_extensions(void) {
    extensions = supported_extensions();
}

// Sizes blocks for that much L2, or with 0 for this CPU's, and returns it. No call may be running.
EXPORT i64 splitserve_assume_l2(i64 bytes) { return l2_bytes = bytes > 0 ? bytes : reported_l2(); }

// Runs the calls in order, up to the first that fails.
EXPORT int splitserve_run(backend *run, const struct call *calls, i64 count, int threads) {
    uint64_t callers_mode = swap_float_mode(KERNEL_FLOAT_MODE);
    enum status status = DONE;
    for (i64 i = 0; i < count && status == DONE; i++) status = run(&calls[i], threads);
    swap_float_mode(callers_mode);
    return status;
}
