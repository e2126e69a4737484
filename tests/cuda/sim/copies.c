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

/* One side of a copy of rows. */
struct rows {
    uintptr_t start;
    size_t pitch;
};

static CUresult find_rows(CUmemorytype type, const void *host, CUdeviceptr device, size_t x,
                          size_t y, size_t pitch, size_t width, struct rows *rows) {
    REQUIRE(pitch >= x + width && pitch <= INT32_MAX, "the pitch %zu is out of range", pitch);
    *rows = (struct rows){(type == CU_MEMORYTYPE_HOST ? (uintptr_t)host : device) + y * pitch + x,
                          pitch};
    REQUIRE(type == CU_MEMORYTYPE_UNIFIED ||
                type == (place_of(rows->start) == ON_DEVICE ? CU_MEMORYTYPE_DEVICE
                                                            : CU_MEMORYTYPE_HOST),
            "%#zx is not of the memory type %d", (size_t)rows->start, type);
    return CUDA_SUCCESS;
}

/* Both sides are in the order of their addresses, so one pass finds any two rows that meet. */
static bool rows_overlap(struct rows a, struct rows b, size_t width, size_t height) {
    for (size_t in_a = 0, in_b = 0; in_a < height && in_b < height;) {
        uintptr_t row_a = a.start + in_a * a.pitch, row_b = b.start + in_b * b.pitch;
        if (row_a + width <= row_b)
            in_a++;
        else if (row_b + width <= row_a)
            in_b++;
        else
            return true;
    }
    return false;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *given, CUstream stream) {
    CALL(NEEDS_CONTEXT);
    size_t width = given->WidthInBytes;
    struct rows dst = {0}, src = {0};
    TRY(find_rows(given->dstMemoryType, given->dstHost, given->dstDevice, given->dstXInBytes,
                  given->dstY, given->dstPitch, width, &dst));
    TRY(find_rows(given->srcMemoryType, given->srcHost, given->srcDevice, given->srcXInBytes,
                  given->srcY, given->srcPitch, width, &src));
    REQUIRE(!rows_overlap(dst, src, width, given->Height), "the source and destination overlap");
    for (size_t row = 0; row < given->Height; row++)
        TRY(copy(dst.start + row * dst.pitch, src.start + row * src.pitch, width, stream, true,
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
