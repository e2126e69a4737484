/* The areas that the driver knows, the rules for using them, and their bytes. */
#include <search.h>
#include <sys/mman.h>

#include "memory.h"

/* Search trees. A mapping lies within a reservation, so reservations have a tree of their own. */
static void *areas, *reservations;
static uint64_t newest_birth;

/* ---- Areas ---- */

/* Areas that overlap compare as equal. */
static int compare(const void *first, const void *second) {
    const struct area *a = first, *b = second;
    return (a->start >= b->start + b->size) - (b->start >= a->start + a->size);
}

static struct area *find(void **tree, uintptr_t start, size_t size) {
    struct area **found = tfind(&(struct area){.start = start, .size = size}, tree, compare);
    return found ? *found : NULL;
}

struct area *area_within(uintptr_t start, size_t size) { return find(&areas, start, size); }

struct area *area_at(uintptr_t address) { return find(&areas, address, 1); }

struct area *reservation_at(uintptr_t address) { return find(&reservations, address, 1); }

static void **tree_for(enum kind kind) { return kind == RESERVED ? &reservations : &areas; }

struct area *add_area(struct area area) {
    struct area *copy = checked(malloc(sizeof *copy));
    *copy = area;
    copy->birth = area.kind == MAPPED ? reservation_at(area.start)->birth : ++newest_birth;
    checked(tsearch(copy, tree_for(area.kind), compare));
    return copy;
}

void remove_area(struct area *area) {
    tdelete(area, tree_for(area->kind), compare);
    free(area);
}

CUresult find_unused_area(uintptr_t start, enum kind kind, struct area **area) {
    *area = area_at(start);
    REQUIRE(*area && (*area)->start == start && (*area)->kind == kind,
            "%#zx is not the start of such memory", (size_t)start);
    REQUIRE(!(*area)->pending_uses, "work is still pending on %#zx", (size_t)start);
    return CUDA_SUCCESS;
}

void *map_pages(size_t size, int protection) {
    void *memory = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* ---- Access ---- */

enum place place_of(uintptr_t address) {
    struct area *area = area_at(address);
    if (area)
        return area->physical || area->kind == MANAGED ? ON_DEVICE : PAGE_LOCKED;
    return reservation_at(address) ? ON_DEVICE : PAGEABLE;
}

struct region region_at(uintptr_t start, size_t size) {
    return (struct region){start, size, place_of(start) == PAGEABLE, newest_birth};
}

static bool may_use(const struct area *area, CUcontext user, enum engine engine, bool writes) {
    if (area->kind == MAPPED)
        return has_bit(writes ? area->writable : area->readable,
                       (engine == PEER_COPY ? area->context : user)->device);
    return !area->physical || engine != KERNEL || area->context == user ||
           has_bit(user->enabled_peers, area->context->device);
}

CUresult check_access(struct region region, CUcontext user, enum engine engine, bool writes) {
    const CUresult fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (region.pageable) {
        REQUIRE_OR(fault, engine != KERNEL || !region.size, "%#zx is not the driver's memory",
                   (size_t)region.start);
        return CUDA_SUCCESS;
    }
    for (size_t address = region.start; address < region.start + region.size;) {
        struct area *area = area_at(address);
        REQUIRE_OR(fault, area, "%#zx is not mapped", address);
        REQUIRE_OR(fault, area->birth <= region.newest_birth, "%#zx has been freed since", address);
        REQUIRE_OR(fault, area->kind != IMPORTED || !was_freed_by_exporter(area->physical),
                   "the process that shared %#zx has freed it", address);
        REQUIRE_OR(fault, may_use(area, user, engine, writes), "device %d has no access to %#zx",
                   user->device, address);
        address = area->start + area->size;
    }
    return CUDA_SUCCESS;
}

/* The areas are there, because the work was checked and an area that is in use stays. */
void count_pending_uses(struct region region, int change) {
    for (uintptr_t address = region.start;
         !region.pageable && address < region.start + region.size;) {
        struct area *area = area_at(address);
        area->pending_uses += change;
        address = area->start + area->size;
    }
}

/* ---- Bytes ---- */

/* As much of a region as is stored in one place, XORed with `key`. */
struct piece {
    uint8_t *bytes, key;
    size_t size;
};

static struct piece piece_of(struct region region, size_t offset) {
    uintptr_t address = region.start + offset;
    struct piece piece = {(uint8_t *)address, 0, region.size - offset};
    struct area *area = region.pageable ? NULL : area_at(address);
    if (area && area->start + area->size - address < piece.size)
        piece.size = area->start + area->size - address;
    if (area && area->physical) {
        piece.bytes = area->physical->bytes + (address - area->start);
        piece.key = DIRT;
    }
    return piece;
}

static void scramble(uint8_t *restrict to, const uint8_t *restrict from, size_t size, uint8_t key) {
    for (size_t index = 0; index < size; index++)
        to[index] = from[index] ^ key;
}

uint8_t *read_region(struct region region) {
    uint8_t *bytes = checked(malloc(region.size + 1));
    for (size_t done = 0; done < region.size;) {
        struct piece piece = piece_of(region, done);
        scramble(bytes + done, piece.bytes, piece.size, piece.key);
        done += piece.size;
    }
    return bytes;
}

void write_region(struct region region, const uint8_t *bytes) {
    for (size_t done = 0; done < region.size;) {
        struct piece piece = piece_of(region, done);
        scramble(piece.bytes, bytes + done, piece.size, piece.key);
        done += piece.size;
    }
}

void fill_region(struct region region, uint32_t value, uint32_t width) {
    for (size_t done = 0; done < region.size;) {
        struct piece piece = piece_of(region, done);
        uint32_t stored = value ^ piece.key * 0x01010101u;
        memset(piece.bytes, (uint8_t)stored, piece.size);
        for (size_t offset = 0; width > 1 && offset + width <= piece.size; offset += width)
            memcpy(piece.bytes + offset, &stored, width);
        done += piece.size;
    }
}
