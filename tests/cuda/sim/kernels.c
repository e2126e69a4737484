/* Device code cannot run here, so a few kernels have stand-ins, which are found by name. */
#include "work.h"

static void run_add_squares(const struct work *work) {
    float *values = (float *)read_region(work->read), *sums = (float *)read_region(work->written);
    for (size_t index = 0; index < work->read.size / sizeof(float); index++)
        sums[index] += values[index] * values[index];
    write_region(work->written, (uint8_t *)sums);
    free(values);
    free(sums);
}

static void run_nothing(const struct work *work) { (void)work; }

/* Those with an item size take (const T *read, T *written, int count). */
static const struct kernel {
    const char *name;
    void (*run)(const struct work *);
    size_t item_size;
} kernels[] = {
    {"add_squares", run_add_squares, sizeof(float)}, /* of examples/cuda_upload.py */
    {"copy_bytes", run_copy, 1},                     /* of tests/witness.py */
    {NULL, run_nothing, 0},                          /* the blank kernel, for any other name */
};

enum { KERNELS = sizeof kernels / sizeof *kernels, MAX_THREADS_PER_BLOCK = 1024 };

static struct CUfunc_st {
    const struct kernel *kernel;
    CUcontext context;
} functions[MAX_DEVICES][KERNELS];

/* A module is its context, and holds every kernel. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    CALL(NEEDS_CONTEXT);
    REQUIRE(image, "there is no image");
    *module = (CUmodule)current_context();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    (void)count, (void)options, (void)values;
    return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
    CALL(NEEDS_INIT);
    return module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    CALL(NEEDS_INIT);
    REQUIRE(module, "there is no module");
    CUcontext context = (CUcontext)module;
    const struct kernel *kernel = kernels;
    while (kernel->name && strcmp(kernel->name, name) != 0)
        kernel++;
    if (!kernel->name && !settings.blank_kernels)
        return CUDA_ERROR_NOT_FOUND;
    *function = &functions[context->device][kernel - kernels];
    **function = (struct CUfunc_st){kernel, context};
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    CALL(NEEDS_INIT);
    REQUIRE(function, "there is no kernel");
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS_PER_BLOCK : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    (void)attribute, (void)value;
    CALL(NEEDS_INIT);
    REQUIRE(function, "there is no kernel");
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void **parameters, void **extra) {
    (void)shared_bytes, (void)extra;
    STREAM_CALL(NEEDS_CONTEXT);
    REQUIRE_OR(CUDA_ERROR_INVALID_HANDLE, function && function->context == stream->context,
               "the kernel and stream differ in context");
    struct work work = {.run = function->kernel->run, .engine = KERNEL};
    if (function->kernel->item_size) {
        size_t count = (size_t)*(int *)parameters[2], size = count * function->kernel->item_size;
        REQUIRE((size_t)grid_x * grid_y * grid_z * block_x * block_y * block_z >= count,
                "too few threads");
        work.read = region_at(*(CUdeviceptr *)parameters[0], size);
        work.written = region_at(*(CUdeviceptr *)parameters[1], size);
    }
    return submit(stream, work);
}
