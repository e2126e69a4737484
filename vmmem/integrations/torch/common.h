// What the two libraries have in common. PyTorch's C++ ABI changes with each release, so _shim.py
// compiles them against the installed one: shim/ for any build, and allocator/ for a CUDA build.
#pragma once

#include <c10/util/Exception.h>

#include "vmmem.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// What PyTorch's own allocator gives.
constexpr size_t CUDA_ALIGNMENT = 512;

inline void throw_unless_ok(vmmem_status status) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != VMMEM_OUT_OF_MEMORY,
                     "vmmem: ", vmmem_last_error());
    TORCH_CHECK(status == VMMEM_OK, "vmmem: ", vmmem_last_error());
}
