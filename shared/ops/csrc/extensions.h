// Instructions that only some CPUs of a backend have. They change its speed, and never a bit.
#pragma once

#include <stdatomic.h>

// In the order of `EXTENSIONS` in library.py.
enum extension { AVX512_VNNI = 1, AVX_VNNI = 2, AMX_INT8 = 4, NEON_DOT = 8 };

extern atomic_uint extensions; // those in use
