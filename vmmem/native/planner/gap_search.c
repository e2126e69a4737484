/* The exact search for a part that has gaps.
 *
 * The search of search.h builds from the bottom up, and so assumes that one of any two conflicting
 * items is wholly under the other. Items with gaps can interlock instead: one may be under the
 * other at first, and above it later. That search still gives two one-sided answers. A plan of the
 * hulls is a plan of the items. And if the pieces cannot fit even when each may move alone, the
 * items cannot fit. What lies between those is left to pair_search.c. */
#include "planner/planner.h"

static struct item loose_piece(const struct item *item, const struct piece *piece) {
    return (struct item){
        .size = piece->top - piece->bottom,
        .padded_size = piece->padded_top - piece->bottom,
        .alignment = greatest_common_divisor(item->alignment, piece->bottom),
        .fixed_offset =
            item->fixed_offset == NOT_FIXED ? NOT_FIXED : item->fixed_offset + piece->bottom,
        .first = piece->first,
        .end = piece->end,
    };
}

/* The search does not depend on the order of the items, so the pieces are not sorted. */
static enum outcome search_loose_pieces(const struct part *part, struct request request) {
    size_t count = (size_t)(pieces_of(part, part->count) - pieces_of(part, 0));
    if (count > MOST_ITEMS_TO_SEARCH)
        return TOO_LARGE;
    struct item *items = malloc(count * sizeof *items);
    request.offsets = malloc(count * sizeof *request.offsets);
    enum outcome outcome = TOO_LARGE;
    if (items && request.offsets) {
        struct part loose = {.items = items, .first = part->first, .end = part->end};
        for (int32_t index = 0; index < part->count; index++)
            for (const struct piece *piece = pieces_of(part, index);
                 piece < pieces_of(part, index + 1); piece++)
                items[loose.count++] = loose_piece(&part->items[index], piece);
        outcome = search_hulls(&loose, request);
    }
    free(items);
    free(request.offsets);
    return outcome;
}

enum outcome search_with_gaps(const struct part *part, struct request request) {
    struct meter *meter = request.meter;
    int64_t share = (meter->limit - meter->steps) / 3;
    meter->limit = meter->steps + share;
    enum outcome hulls = search_hulls(part, request);
    if (hulls == FOUND)
        return FOUND;
    meter->limit = meter->steps + share;
    enum outcome pairs = search_pairs(part, request);
    if (pairs == FOUND || pairs == IMPOSSIBLE)
        return pairs;
    meter->limit = meter->steps + share;
    enum outcome pieces = search_loose_pieces(part, request);
    if (pieces == IMPOSSIBLE)
        return IMPOSSIBLE;
    return hulls == UNDECIDED || pairs == UNDECIDED || pieces == UNDECIDED ? UNDECIDED : TOO_LARGE;
}
