/* What a program sets on the pages of its blocks: protection, locks and lasting advice. */
#pragma once

#include "support/base.h"

/* For each block that the pool has just given to this thread. */
void note_new_block(void *ptr, size_t nbytes);

/* Before a block goes back to the pool, or is resized. It may change errno. */
void undo_page_settings(void *ptr, size_t nbytes);
