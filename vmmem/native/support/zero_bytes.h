/* Clearing and copying that write nothing where the right zeros are there already. Reading memory
 * that was never written does not make it resident, so a sparsely written block stays sparse. */
#pragma once

#include "support/base.h"

/* The bytes may be ones that AddressSanitizer has been told are free. */
bool is_all_zero(uintptr_t start, size_t nbytes);

void clear_sparsely(uintptr_t start, size_t nbytes);
void copy_sparsely(uintptr_t to, uintptr_t from, size_t nbytes);
