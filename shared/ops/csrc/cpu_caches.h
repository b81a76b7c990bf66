// The size of a core's L2 cache. Blocks of work follow it, and no bit does.
#pragma once

#include "calls.h"

extern i64 l2_bytes;

i64 reported_l2(void);
