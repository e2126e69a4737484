/* Memory and events that another process can open.
 *
 * An exported allocation moves into a memory file, which the other process opens through /proc. The
 * file has one byte more than the allocation, and the exporter sets that when it frees it. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "work.h"

enum { MEMORY_TAG = 0x6d656d, EVENT_TAG = 0x657674 };

/* The contents of a handle. */
struct ticket {
    int tag, device, file;
    pid_t process;
    uint64_t inode, size;
};

_Static_assert(sizeof(struct ticket) <= CU_IPC_HANDLE_SIZE, "a ticket fits in a handle");

struct sharing {
    struct ticket ticket;
    int file;
    /* The rest is for the importer. */
    struct area *area;
    int openings;
    struct sharing *next;
};

static struct sharing *imports;

static void write_handle(char *handle, struct ticket ticket) {
    memset(handle, 0, CU_IPC_HANDLE_SIZE);
    memcpy(handle, &ticket, sizeof ticket);
}

static CUresult read_handle(const char *handle, int tag, struct ticket *ticket) {
    memcpy(ticket, handle, sizeof *ticket);
    if (ticket->tag != tag)
        return CUDA_ERROR_INVALID_HANDLE;
    return ticket->process == getpid() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

/* 0 if the file is not open. */
static uint64_t inode_of(int file) {
    struct stat status;
    return fstat(file, &status) == 0 ? status.st_ino : 0;
}

/* ---- Exporting ---- */

static CUresult start_exporting(struct physical *physical) {
    int file = move_to_file(physical, 1);
    if (file < 0)
        return CUDA_ERROR_MAP_FAILED;
    physical->sharing = checked(malloc(sizeof *physical->sharing));
    *physical->sharing = (struct sharing){.ticket = {MEMORY_TAG, physical->context->device, file,
                                                     getpid(), inode_of(file), physical->size},
                                          .file = file};
    return CUDA_SUCCESS;
}

void stop_exporting(struct physical *physical) {
    if (pwrite(physical->sharing->file, "\1", 1, (off_t)physical->size) != 1)
        checked(NULL);
    close(physical->sharing->file);
    free(physical->sharing);
}

/* Programs try this to learn whether memory can be shared, so a refusal is no violation. The handle
 * stands for the whole allocation, wherever in it `ptr` points. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr ptr) {
    CALL(NEEDS_CONTEXT);
    struct area *area = area_at(ptr);
    if (!area || area->kind != ALLOCATED)
        return CUDA_ERROR_INVALID_VALUE;
    if (!area->physical->sharing)
        TRY(start_exporting(area->physical));
    write_handle(handle->reserved, area->physical->sharing->ticket);
    return CUDA_SUCCESS;
}

/* ---- Importing ---- */

bool was_freed_by_exporter(const struct physical *physical) {
    char freed;
    return pread(physical->sharing->file, &freed, 1, (off_t)physical->size) != 1 || freed;
}

static struct sharing *find_import(struct ticket ticket) {
    struct sharing *import = imports;
    while (import &&
           !(import->ticket.inode == ticket.inode && import->area->context == current_context()))
        import = import->next;
    return import;
}

static CUresult start_importing(struct ticket ticket) {
    int device = current_context()->device;
    if (device != ticket.device && !can_be_peers(device, ticket.device))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)ticket.process, ticket.file);
    struct stat status;
    bool is_there = stat(path, &status) == 0 && status.st_ino == ticket.inode;
    int file = is_there ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return CUDA_ERROR_INVALID_HANDLE; /* the exporter has freed it, or has ended */
    struct sharing *import = checked(malloc(sizeof *import));
    struct physical *physical = checked(malloc(sizeof *physical));
    *physical = (struct physical){
        .size = ticket.size, .bytes = map_file(file, ticket.size), .sharing = import};
    *import = (struct sharing){ticket, file, add_device_area(IMPORTED, physical), 0, imports};
    imports = import;
    return CUDA_SUCCESS;
}

static void stop_importing(struct physical *physical) {
    struct sharing **link = &imports, *import = physical->sharing;
    while (*link != import)
        link = &(*link)->next;
    *link = import->next;
    remove_device_area(import->area);
    munmap(physical->bytes, physical->size);
    close(import->file);
    free(import);
    free(physical);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *ptr, CUipcMemHandle handle, unsigned flags) {
    CALL(NEEDS_CONTEXT | UNSAFE);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "the flags are wrong");
    struct ticket ticket;
    TRY(read_handle(handle.reserved, MEMORY_TAG, &ticket));
    if (!find_import(ticket))
        TRY(start_importing(ticket));
    struct sharing *import = find_import(ticket);
    import->openings++;
    *ptr = import->area->start;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    struct area *area = area_at(ptr);
    REQUIRE(area && area->kind == IMPORTED && area->start == ptr, "%#llx was not opened", ptr);
    if (area->physical->sharing->openings > 1) {
        area->physical->sharing->openings--;
        return CUDA_SUCCESS;
    }
    TRY(find_unused_area(ptr, IMPORTED, &area));
    stop_importing(area->physical);
    return CUDA_SUCCESS;
}

/* ---- Events ----
 *
 * Recording an interprocess event runs the work before it at once. So the other process always
 * finds it complete, and the two share no state. */

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event_handle) {
    CALL(NEEDS_INIT);
    struct event *event;
    TRY(find_event(event_handle, &event));
    REQUIRE(event->flags & CU_EVENT_INTERPROCESS, "the event was not created for sharing");
    write_handle(handle->reserved, (struct ticket){.tag = EVENT_TAG, .process = getpid()});
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
    CALL(NEEDS_CONTEXT);
    struct ticket ticket;
    TRY(read_handle(handle.reserved, EVENT_TAG, &ticket));
    return create_event(event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
}
