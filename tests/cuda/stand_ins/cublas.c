/* cuBLAS's handles, and its products of real matrices, each of which is one blank kernel. */
#include <stdlib.h>

#include "stand_in.h"

enum { SUCCESS = 0, ALLOC_FAILED = 3, EXECUTION_FAILED = 13 };

struct handle {
    void *stream;
    int math_mode, pointer_mode;
};

int cublasCreate_v2(struct handle **handle) {
    *handle = calloc(1, sizeof **handle);
    return *handle ? SUCCESS : ALLOC_FAILED;
}

int cublasDestroy_v2(struct handle *handle) {
    free(handle);
    return SUCCESS;
}

#define SETTING(getter, setter, Type, field)                                                       \
    int getter(const struct handle *handle, Type *value) {                                         \
        *value = handle->field;                                                                    \
        return SUCCESS;                                                                            \
    }                                                                                              \
    int setter(struct handle *handle, Type value) {                                                \
        handle->field = value;                                                                     \
        return SUCCESS;                                                                            \
    }

SETTING(cublasGetStream_v2, cublasSetStream_v2, void *, stream)
SETTING(cublasGetMathMode, cublasSetMathMode, int, math_mode)
SETTING(cublasGetPointerMode_v2, cublasSetPointerMode_v2, int, pointer_mode)

int cublasSetWorkspace_v2(struct handle *handle, void *workspace, size_t size) { return SUCCESS; }

/* The arguments after the handle describe matrices, which a blank kernel does not read. */
#define PRODUCT(name)                                                                              \
    int name(const struct handle *handle) {                                                        \
        return standInLaunch(handle->stream) ? EXECUTION_FAILED : SUCCESS;                         \
    }

PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)
PRODUCT(cublasDotEx)
