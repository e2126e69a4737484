/* Pages whose memory has gone back to the backend although they are in use.
 *
 * A sleeping page still counts as resident, and may become idle and be discarded like any other. So
 * the spans and the idle lists need know nothing of sleep. */
#pragma once

#include "ranges/pages.h"

/* Copies a range's resident pages to host memory, and back. */
vmmem_status range_save(struct backend *backend, struct range *range);
vmmem_status range_restore(struct backend *backend, struct range *range);
void range_drop_saved(struct range *range);

/* Gives back the memory of a window's resident pages. Returns false if the backend kept some. */
bool pages_put_to_sleep(struct page_store *store, struct window window);

/* Gives new memory to a window's sleeping pages. After a failure, some may have it. */
vmmem_status pages_wake(struct page_store *store, struct window window, size_t bundle_pages);

/* For resident pages that have just been discarded while the pool sleeps. */
void pages_forget_sleep(struct page_store *store, struct window window);
