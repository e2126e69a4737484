/* An allocator's state in a few lines of text. It allocates nothing, because it is part of the
 * message when memory has run out. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/allocator.h"

enum { LARGEST_SHOWN = 5, ORIGIN_BYTES = 140, BAND_COUNT = 4 };

static const size_t BAND_TOPS[BAND_COUNT] = {64 * KIB, 2 * MIB, 64 * MIB, SIZE_MAX};

struct histogram {
    size_t blocks[BAND_COUNT], bytes[BAND_COUNT];
    struct found_block largest[LARGEST_SHOWN];
};

static void count_block(void *context, struct found_block block) {
    struct histogram *histogram = context;
    int band = 0;
    while (block.nbytes > BAND_TOPS[band])
        band++;
    histogram->blocks[band]++;
    histogram->bytes[band] += block.nbytes;
    for (int rank = 0; rank < LARGEST_SHOWN; rank++) {
        if (block.nbytes > histogram->largest[rank].nbytes) {
            struct found_block displaced = histogram->largest[rank];
            histogram->largest[rank] = block;
            block = displaced;
        }
    }
}

struct size_text {
    char text[24];
};

static struct size_text readable(size_t nbytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t power = min_size(floor_log2(nbytes | 1) / 10, 4);
    struct size_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", power > 0,
             (double)nbytes / (double)((size_t)1 << 10 * power), units[power]);
    return result;
}

struct output {
    char *next;
    size_t room;
};

__attribute__((format(printf, 2, 3))) static void print(struct output *out, const char *format,
                                                        ...) {
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(out->next, out->room, format, arguments);
    va_end(arguments);
    size_t written = min_size(wanted < 0 ? 0 : (size_t)wanted, out->room - 1);
    out->next += written;
    out->room -= written;
}

static void print_totals(struct output *out, vmmem_allocator *allocator) {
    vmmem_stats stats;
    allocator_read_stats(allocator, &stats);
    print(out, "%s allocator on %s, limit %s", allocator->type == VMMEM_NAIVE ? "naive" : "pooled",
          device_name(allocator->device).text,
          allocator->auto_limit                 ? "auto"
          : allocator->limit == VMMEM_UNLIMITED ? "none"
                                                : readable(allocator->limit).text);
    print(out, "\n  live     %10s, at peak %s", readable(stats.live_bytes).text,
          readable(stats.peak_live_bytes).text);
    print(out, "\n  reserved %10s, at peak %s", readable(stats.reserved_bytes).text,
          readable(stats.peak_reserved_bytes).text);
    if (allocator->asleep)
        print(out, "\n  asleep: its blocks have no memory");
    if (stats.pending_bytes)
        print(out, "\n  pending  %10s", readable(stats.pending_bytes).text);
    if (allocator->exempt_bytes)
        print(out, "\n  exempt   %10s, from malloc: live, but outside the limit",
              readable(allocator->exempt_bytes).text);
    const struct paging_ops *paging = allocator->backend->paging;
    bool moves_pages = layer_with(allocator_top(allocator), compact) && paging;
    const char *reason = moves_pages && paging->why_no_moves ? paging->why_no_moves() : NULL;
    if (reason)
        print(out, "\n  page moving is off: %s", reason);
}

static void print_blocks(struct output *out, vmmem_allocator *allocator) {
    struct histogram histogram = {0};
    layer_call(allocator_top(allocator), visit, count_block, &histogram);
    for (int band = 0; band < BAND_COUNT; band++) {
        bool last = band == BAND_COUNT - 1;
        if (histogram.blocks[band])
            print(out, "\n  %s in %zu block%s %s %s", readable(histogram.bytes[band]).text,
                  histogram.blocks[band], histogram.blocks[band] == 1 ? "" : "s",
                  last ? "above" : "of up to", readable(BAND_TOPS[band - last]).text);
    }
    for (int rank = 0; rank < LARGEST_SHOWN && histogram.largest[rank].nbytes; rank++) {
        struct found_block block = histogram.largest[rank];
        char origin[ORIGIN_BYTES];
        print(out, "%s\n  %10s at %p", rank ? "" : "\nlargest blocks", readable(block.nbytes).text,
              block.base);
        if (layer_call_or(false, allocator_top(allocator), describe_block, block.base, origin,
                          sizeof origin))
            print(out, "  %.*s", (int)strcspn(origin, "\r\n"), origin);
    }
}

static void rank_holder(void *context, struct holder holder) {
    for (struct holder *largest = context, *end = largest + LARGEST_SHOWN; largest < end;
         largest++) {
        if (holder.nbytes > largest->nbytes) {
            struct holder displaced = *largest;
            *largest = holder;
            holder = displaced;
        }
    }
}

static void print_holders(struct output *out, vmmem_allocator *allocator) {
    struct holder largest[LARGEST_SHOWN] = {0};
    layer_call_or((void)0, allocator_top(allocator), visit_holders, rank_holder, largest);
    for (int rank = 0; rank < LARGEST_SHOWN && largest[rank].nbytes; rank++) {
        const struct holder *holder = &largest[rank];
        char place[ORIGIN_BYTES];
        holder->describe(holder, place, sizeof place);
        print(out, "%s\n  %10s in %zu block%s  %s", rank ? "" : "\nlines that hold the most",
              readable(holder->nbytes).text, holder->blocks, holder->blocks == 1 ? "" : "s", place);
    }
}

void vmmem_allocator_summary(vmmem_allocator *allocator, char *text, size_t size) {
    if (!size)
        return;
    struct output out = {text, size};
    allocator_lock(allocator);
    print_totals(&out, allocator);
    print_blocks(&out, allocator);
    print_holders(&out, allocator);
    allocator_unlock(allocator);
}
