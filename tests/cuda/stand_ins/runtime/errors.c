/* The thread's last error, and the words for each error. */
#include "runtime.h"

static _Thread_local cudaError_t last_error;

cudaError_t noted(int result) {
    if (result != cudaSuccess && result != cudaErrorNotReady)
        last_error = (cudaError_t)result;
    return (cudaError_t)result;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

/* These are the driver's names, such as CUDA_ERROR_OUT_OF_MEMORY. */
const char *cudaGetErrorName(cudaError_t error) {
    const char *name;
    return cuGetErrorName((CUresult)error, &name) ? "unrecognized error code" : name;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : cudaGetErrorName(error);
}
