/* Settings that are given as text. */
#pragma once

#include "vmmem.h"

/* Gives a pool the settings of VMMEM_CACHE_LIMIT and VMMEM_DECAY. */
vmmem_status apply_environment(vmmem_allocator *pool);
