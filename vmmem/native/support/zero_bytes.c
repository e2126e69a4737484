#include "support/zero_bytes.h"

#include <string.h>

/* The smallest system page. */
#define PIECE (4 * KIB)

typedef uint64_t __attribute__((may_alias, aligned(1))) word;

__attribute__((no_sanitize("address"))) bool is_all_zero(uintptr_t start, size_t nbytes) {
    uintptr_t end = start + nbytes;
    for (; start + sizeof(word[8]) <= end; start += sizeof(word[8])) {
        const word *words = (const word *)start;
        if (words[0] | words[1] | words[2] | words[3] | words[4] | words[5] | words[6] | words[7])
            return false;
    }
    for (; start < end; start++)
        if (*(const char *)start)
            return false;
    return true;
}

/* How many bytes, in whole pieces of `to`, are all zero in `from` (or, if not `zero`, have data).
 */
static size_t run_length(uintptr_t to, uintptr_t from, size_t nbytes, bool zero) {
    size_t length = 0;
    while (length < nbytes) {
        size_t piece = min_size(nbytes - length, PIECE - (to + length) % PIECE);
        if (is_all_zero(from + length, piece) != zero)
            break;
        length += piece;
    }
    return length;
}

void clear_sparsely(uintptr_t start, size_t nbytes) {
    for (uintptr_t end = start + nbytes; start < end;) {
        start += run_length(start, start, end - start, true);
        size_t length = run_length(start, start, end - start, false);
        memset((void *)start, 0, length);
        start += length;
    }
}

void copy_sparsely(uintptr_t to, uintptr_t from, size_t nbytes) {
    for (size_t done = 0; done < nbytes;) {
        size_t length = run_length(to + done, from + done, nbytes - done, true);
        clear_sparsely(to + done, length);
        done += length;
        length = run_length(to + done, from + done, nbytes - done, false);
        memcpy((void *)(to + done), (void *)(from + done), length);
        done += length;
    }
}
