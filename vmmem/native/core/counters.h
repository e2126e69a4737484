/* Counting blocks, for the layers that do. */
#pragma once

#include "vmmem.h"

/* The comparison is signed because live_bytes can dip below zero for a while: one thread may count
 * the free of a block whose allocation is still in another thread's own counters. */
static inline void update_peak(vmmem_stats *stats, uint64_t live_bytes) {
    if ((int64_t)live_bytes > (int64_t)stats->peak_live_bytes)
        stats->peak_live_bytes = live_bytes;
}

static inline void count_alloc(vmmem_stats *stats, size_t nbytes) {
    stats->allocs++;
    update_peak(stats, stats->live_bytes += nbytes);
}

static inline void count_free(vmmem_stats *stats, size_t nbytes) {
    stats->frees++;
    stats->live_bytes -= nbytes;
}

static inline void count_resize(vmmem_stats *stats, size_t former, size_t nbytes) {
    update_peak(stats, stats->live_bytes += nbytes - former);
}

/* For a layer that delays frees or pads blocks, so that its inner layer counts too much as live. */
static inline void copy_block_counts(vmmem_stats *to, const vmmem_stats *from) {
    to->live_bytes = from->live_bytes;
    to->peak_live_bytes = from->peak_live_bytes;
    to->allocs = from->allocs;
    to->frees = from->frees;
}
