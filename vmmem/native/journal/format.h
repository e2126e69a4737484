/* A journal's file. vmmem/lifetimes/journal.py reads it.
 *
 * It is a header and then chunks of three kinds:
 *
 *   table    a record for each block that is live now, or was live at the peak
 *   ring     a copy of each freed block's record, which replaces the oldest once the ring is full
 *   texts    labels, frames and stacks, each written once
 *
 * The process may be killed between any two stores. So a record counts only if its check is right,
 * and an event only once the header's `steps` includes it. */
#pragma once

#include "support/base.h"

#define JOURNAL_SIGNATURE "vmmem journal\n"
#define JOURNAL_SUFFIX ".journal"

/* This stands at the trace's own name. The journal cannot, because a program that wrote a file of
 * that name would cut the mapping short, and die of it. */
#define JOURNAL_NOTE                                                                               \
    "vmmem trace, version 2: unfinished\n"                                                         \
    "Its events are in the file beside this one whose name adds .journal. Keep the two "           \
    "together.\n"

enum { JOURNAL_VERSION = 1, JOURNAL_HEADER_BYTES = 4096, CHUNK_BYTES = 65536 };

/* Steps count allocations and frees from 0. Times are microseconds since the Unix epoch. */
struct journal_header {
    char signature[16];
    uint64_t version;
    uint64_t steps;
    uint64_t peak_step;     /* the first step after which the most bytes were live */
    uint64_t complete_from; /* No block that was live at this step or later has been replaced. */
    uint64_t latest_time;
    uint64_t ended;
    uint64_t error;           /* the errno that stopped the journal early, or 0 */
    uint64_t events_too_late; /* those that came after that */
};

/* A text's number is its offset in the file, divided by this. 0 is no text. */
enum { TEXT_UNIT = 8 };

struct block_record {
    uint64_t lower, upper; /* `upper` is 0 while the block is live */
    uint64_t nbytes;
    uint64_t ordinal; /* how many blocks were allocated before it */
    uint64_t lower_time, upper_time;
    uint32_t stack, label;
    uint32_t alignment_log2; /* 0 for the device's usual alignment */
    uint32_t check;
};

enum chunk_kind { CHUNK_TABLE = 1, CHUNK_RING, CHUNK_TEXTS };

/* It takes the room of one record. */
struct chunk_header {
    uint64_t kind;
    uint64_t next_in_ring; /* an offset, for the writer alone */
};

enum {
    CHUNK_HEADER_BYTES = sizeof(struct block_record),
    RECORDS_PER_CHUNK = (CHUNK_BYTES - CHUNK_HEADER_BYTES) / sizeof(struct block_record),
};

/* A label is UTF-8. A frame is a line of 32 bits, and then its file and its function, each ending
 * in NUL. A stack is the numbers of its frames, innermost first. */
struct text_record {
    uint32_t nbytes;
    char bytes[];
};
