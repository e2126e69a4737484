/* Handles of physical memory as file descriptors. The file has the memory's bytes, and then a
 * label. So the memory lasts for as long as any process has a descriptor, a handle or a mapping. */
#include <sys/stat.h>
#include <unistd.h>

#include "memory.h"

enum { LABEL_TAG = 0x6c61626c };

struct label {
    int tag, hardware_number, rdma_capable;
};

static CUresult start_exporting(struct physical *physical) {
    struct label label = {LABEL_TAG, hardware_number(physical->context->device),
                          physical->rdma_capable};
    if ((physical->file = move_to_file(physical, sizeof label)) < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    if (pwrite(physical->file, &label, sizeof label, (off_t)physical->size) != sizeof label)
        checked(NULL);
    physical->exporting = EXPORTED;
    return CUDA_SUCCESS;
}

/* Each call gives a new descriptor. Nothing promises that exec closes it, so here it does not. */
CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    CALL(NEEDS_INIT | mapping_call());
    struct physical *physical;
    TRY(find_physical(handle, &physical));
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags,
            "the type or flags are wrong");
    REQUIRE(physical->exporting == EXPORTABLE || physical->exporting == EXPORTED,
            "the handle was not created here, or not with that type");
    if (physical->exporting == EXPORTABLE)
        TRY(start_exporting(physical));
    *(int *)descriptor = dup(physical->file);
    return *(int *)descriptor < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

/* Gives the size of the memory, or 0 if the file is not one of ours. */
static size_t read_label(int file, struct label *label) {
    struct stat status;
    if (fstat(file, &status) != 0 || (size_t)status.st_size <= sizeof *label)
        return 0;
    size_t size = (size_t)status.st_size - sizeof *label;
    bool was_read = pread(file, label, sizeof *label, (off_t)size) == sizeof *label;
    return was_read && label->tag == LABEL_TAG ? size : 0;
}

/* Each call gives a new handle. The descriptor is passed in place of a pointer, not through one,
 * and stays the caller's. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type) {
    CALL(NEEDS_INIT | mapping_call());
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "the type is wrong");
    struct label label;
    int file = (int)(intptr_t)descriptor;
    size_t size = file == (intptr_t)descriptor ? read_label(file, &label) : 0;
    REQUIRE(size, "%p is no descriptor of exported memory", descriptor);
    int device = label.hardware_number - hardware_number(0);
    if (device < 0 || device >= (int)settings.devices || !can_export(device))
        return CUDA_ERROR_NOT_SUPPORTED;
    struct physical *physical = checked(malloc(sizeof *physical));
    *physical = (struct physical){.context = &contexts[device],
                                  .size = size,
                                  .bytes = map_file(file, size),
                                  .references = 1,
                                  .rdma_capable = label.rdma_capable,
                                  .exporting = FROM_DESCRIPTOR};
    *handle = add_memory_handle(physical);
    return CUDA_SUCCESS;
}
