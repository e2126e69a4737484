/* cuBLASLt's matrix product, as one blank kernel. Its descriptors hold nothing. cublasLt.h needs
 * headers of the CUDA compiler, so the parameters are declared here, up to the last one used. */
#include <stdint.h>

#include "stand_in.h"

enum { SUCCESS = 0, EXECUTION_FAILED = 13, VERSION = 130000 };

struct heuristic_result {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
};

size_t cublasLtGetVersion(void) { return VERSION; }

#define DESCRIPTOR(Name)                                                                           \
    int Name##Create(const void **descriptor) {                                                    \
        *descriptor = #Name;                                                                       \
        return SUCCESS;                                                                            \
    }                                                                                              \
    int Name##SetAttribute(void) { return SUCCESS; }                                               \
    int Name##Destroy(void) { return SUCCESS; }

DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatrixLayout)
DESCRIPTOR(cublasLtMatmulPreference)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a_layout, void *b_layout,
                                   void *c_layout, void *d_layout, void *preference, int wanted,
                                   struct heuristic_result *first, int *found) {
    *first = (struct heuristic_result){.status = SUCCESS};
    *found = 1;
    return SUCCESS;
}

int cublasLtMatmul(void *handle, void *product, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_bytes, void *stream) {
    return standInLaunch(stream) ? EXECUTION_FAILED : SUCCESS;
}
