/* Copies and fills. */
#include "work.h"

static CUresult submit_to(CUstream handle, struct work work, bool wait) {
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(submit(stream, work));
    return wait ? synchronize_stream(stream) : CUDA_SUCCESS;
}

/* ---- Copies ---- */

void run_copy(const struct work *work) {
    uint8_t *bytes = work->staged ? NULL : read_region(work->read);
    write_region(work->written, bytes ? bytes : work->staged);
    free(bytes);
}

static CUresult copy(uintptr_t dst, uintptr_t src, size_t size, CUstream stream, bool async,
                     enum engine engine) {
    REQUIRE(dst + size <= src || src + size <= dst, "the source and destination overlap");
    enum place to = place_of(dst), from = place_of(src);
    bool wait = to != ON_DEVICE && from != ON_DEVICE;
    if (async)
        wait |= to == PAGEABLE && !settings.pageable_is_late;
    else
        wait |= to != ON_DEVICE || from == PAGE_LOCKED ||
                (from == PAGEABLE && settings.pageable_is_late);
    struct work work = {.run = run_copy,
                        .engine = engine,
                        .written = region_at(dst, size),
                        .read = region_at(src, size)};
    return submit_to(stream, work, wait);
}

#define COPIES(blocking, queued, To, From)                                                         \
    CUresult blocking(To dst, From src, size_t size) {                                             \
        CALL(NEEDS_CONTEXT | UNSAFE);                                                              \
        return copy((uintptr_t)dst, (uintptr_t)src, size, NULL, false, COPY);                      \
    }                                                                                              \
    CUresult queued(To dst, From src, size_t size, CUstream stream) {                              \
        CALL(NEEDS_CONTEXT);                                                                       \
        return copy((uintptr_t)dst, (uintptr_t)src, size, stream, true, COPY);                     \
    }

COPIES(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr)
COPIES(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, const void *)
COPIES(cuMemcpyDtoH, cuMemcpyDtoHAsync, void *, CUdeviceptr)
COPIES(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, CUdeviceptr)

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src,
                           CUcontext src_context, size_t size, CUstream stream) {
    CALL(NEEDS_CONTEXT);
    /* Each side must be memory that the context given for it can use directly. */
    TRY(check_access(region_at(dst, size), dst_context, KERNEL, true));
    TRY(check_access(region_at(src, size), src_context, KERNEL, false));
    return copy(dst, src, size, stream, true, PEER_COPY);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *rows, CUstream stream) {
    CALL(NEEDS_CONTEXT);
    size_t width = rows->WidthInBytes;
    REQUIRE(rows->srcPitch >= width && rows->dstPitch >= width, "a pitch is less than the width");
    REQUIRE(rows->srcPitch <= INT32_MAX && rows->dstPitch <= INT32_MAX, "a pitch is too large");
    uintptr_t dst =
        rows->dstMemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)rows->dstHost : rows->dstDevice;
    uintptr_t src =
        rows->srcMemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)rows->srcHost : rows->srcDevice;
    for (size_t row = 0; row < rows->Height; row++)
        TRY(copy(dst + (rows->dstY + row) * rows->dstPitch + rows->dstXInBytes,
                 src + (rows->srcY + row) * rows->srcPitch + rows->srcXInBytes, width, stream, true,
                 COPY));
    return CUDA_SUCCESS;
}

/* ---- Fills ---- */

static void run_fill(const struct work *work) {
    fill_region(work->written, work->value, work->width);
}

static CUresult fill(CUdeviceptr ptr, uint32_t value, uint32_t width, size_t count, CUstream stream,
                     bool async) {
    REQUIRE(ptr % width == 0 && place_of(ptr) != PAGEABLE, "%#llx cannot be filled", ptr);
    struct work work = {.run = run_fill,
                        .engine = KERNEL,
                        .written = region_at(ptr, count * width),
                        .value = value,
                        .width = width};
    return submit_to(stream, work, !async && place_of(ptr) == PAGE_LOCKED);
}

#define FILLS(blocking, queued, Value)                                                             \
    CUresult blocking(CUdeviceptr ptr, Value value, size_t count) {                                \
        CALL(NEEDS_CONTEXT);                                                                       \
        return fill(ptr, value, sizeof value, count, NULL, false);                                 \
    }                                                                                              \
    CUresult queued(CUdeviceptr ptr, Value value, size_t count, CUstream stream) {                 \
        CALL(NEEDS_CONTEXT);                                                                       \
        return fill(ptr, value, sizeof value, count, stream, true);                                \
    }

FILLS(cuMemsetD8, cuMemsetD8Async, unsigned char)
FILLS(cuMemsetD16, cuMemsetD16Async, unsigned short)
FILLS(cuMemsetD32, cuMemsetD32Async, unsigned)
