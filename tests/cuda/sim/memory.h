/* What lies at each address, and who may use it. */
#pragma once

#include "sim.h"

enum { DIRT = 0xcd, HOST_PAGE = 4096 };

/* Device memory. Its bytes are stored XORed with DIRT, so that fresh pages read as DIRT. */
struct physical {
    CUcontext context;
    size_t size;
    uint8_t *bytes;
    int references; /* the handle, and each mapping */
    bool rdma_capable;
    struct sharing *sharing; /* NULL unless cuIpcGetMemHandle has let another process see it */
    enum { UNEXPORTABLE, EXPORTABLE, EXPORTED, FROM_DESCRIPTOR } exporting;
    int file; /* once it is EXPORTED, and until its handle is released */
};

enum kind { ALLOCATED, IMPORTED, MAPPED, MANAGED, HOST_ALLOCATED, HOST_REGISTERED, RESERVED };

struct area {
    uintptr_t start;
    size_t size;
    enum kind kind;
    CUcontext context;
    struct physical *physical;   /* NULL where the CPU can use the address */
    unsigned readable, writable; /* for a mapping, a bit for each device */
    uint64_t birth;              /* areas are numbered; a mapping has its reservation's number */
    size_t pending_uses;
};

/* Some bytes that work uses. */
struct region {
    uintptr_t start;
    size_t size;
    bool pageable;
    uint64_t newest_birth; /* a younger area has only inherited the address */
};

enum place { PAGEABLE, PAGE_LOCKED, ON_DEVICE };

enum engine { KERNEL, COPY, PEER_COPY };

/* ---- address_space.c ---- */

struct area *add_area(struct area area);
void remove_area(struct area *area);
/* Any area but a reservation that overlaps the range, or NULL. */
struct area *area_within(uintptr_t start, size_t size);
struct area *area_at(uintptr_t address);
struct area *reservation_at(uintptr_t address);
/* Finds the area that a call is about to remove, which no queued work may use. */
CUresult find_unused_area(uintptr_t start, enum kind kind, struct area **area);

/* Anonymous pages, or NULL. */
void *map_pages(size_t size, int protection);

enum place place_of(uintptr_t address);
struct region region_at(uintptr_t start, size_t size);
CUresult check_access(struct region region, CUcontext user, enum engine engine, bool writes);
void count_pending_uses(struct region region, int change);

/* The caller frees the copy. */
uint8_t *read_region(struct region region);
void write_region(struct region region, const uint8_t *bytes);
void fill_region(struct region region, uint32_t value, uint32_t width);

/* ---- allocations.c ---- */

CUresult create_physical(CUcontext context, size_t size, struct physical **physical);
void unref_physical(struct physical *physical);
/* Gives the memory an address of its own, in the current context. */
struct area *add_device_area(enum kind kind, struct physical *physical);
void remove_device_area(struct area *area);

/* ---- virtual_memory.c ---- */

/* The kind of call that its functions are, besides NEEDS_INIT. */
int mapping_call(void);
CUmemGenericAllocationHandle add_memory_handle(struct physical *physical);
CUresult find_physical(CUmemGenericAllocationHandle handle, struct physical **physical);

/* ---- memory_files.c ---- */

/* Moves the bytes into a new file, with `spare` more after them. Gives its descriptor, or -1. */
int move_to_file(struct physical *physical, size_t spare);
uint8_t *map_file(int file, size_t size);

/* ---- ipc.c ---- */

void stop_exporting(struct physical *physical);
bool was_freed_by_exporter(const struct physical *physical);
