/* The system pages within a page of host memory. Only the kernel knows which of them have been
 * written, so it is asked. */
#pragma once

#include "ranges/range.h"

/* The bytes of [start, start + size) that have no memory yet, to within a system page. */
size_t count_unwritten(uintptr_t start, size_t size);

/* Whether most samples of a stretch of whole granules are not zero. Memory that was only read looks
 * resident to count_unwritten, although all of it is one shared page of zeros. */
bool holds_data(uintptr_t start, size_t size);

/* Takes the page faults of fresh memory now. It still reads as zero. */
void populate(uintptr_t start, size_t size);

/* Makes a new block read as zero, and leaves what was never written untouched. `claimed` has those
 * of its pages whose known_zero is set. It needs no lock. */
void clear_block(uintptr_t start, size_t nbytes, struct window claimed);

/* Gives back the memory of a page's granules, except those marked `used`. Returns their bytes. */
size_t release_granules(struct range *range, size_t page, const bool used[MOST_SYSTEM_PAGES]);
