/* Where a loaded library lies, so as to recognise the calls that come from it. */
#pragma once

#include <link.h>

#include "support/base.h"

/* The address that the calling entry point will return to. */
#define CALLER __builtin_return_address(0)

struct code_range {
    uintptr_t start, nbytes;
};

/* `start` is the address at which the library was loaded. */
static inline struct code_range code_range_at(uintptr_t start) {
    ASSERT(start);
    struct code_range range = {.start = start};
    const ElfW(Ehdr) *header = (const void *)start;
    const ElfW(Phdr) *segments = (const void *)(start + header->e_phoff);
    for (size_t index = 0; index < header->e_phnum; index++)
        if (segments[index].p_type == PT_LOAD)
            range.nbytes =
                max_size(range.nbytes, segments[index].p_vaddr + segments[index].p_memsz);
    return range;
}

static inline bool code_range_has(struct code_range range, const void *address) {
    return (uintptr_t)address - range.start < range.nbytes;
}
