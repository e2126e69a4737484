/* A stand-in for the CUDA runtime, over the simulated driver. The two libraries number their errors
 * alike and share their handles, so most functions are one call to the driver. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <string.h>

#include "stand_in.h"

enum { MAX_DEVICES = 8 };

/* Keeps a failure for cudaGetLastError, and returns it. */
cudaError_t noted(int result);

/* Makes the primary context of the thread's device current, creating it if need be. */
CUresult use_device(void);
CUresult primary_context(int device, CUcontext *context);
int current_device(void);

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int tried = (call);                                                                        \
        if (tried)                                                                                 \
            return noted(tried);                                                                   \
    } while (0)

/* Makes a driver call in the thread's context. */
#define FORWARD(call)                                                                              \
    ({                                                                                             \
        CUresult prepared = use_device();                                                          \
        noted(prepared ? prepared : (call));                                                       \
    })
