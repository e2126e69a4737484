/* A segment tree over the sections, laid out and used as in range_max.c. Where that one keeps a
 * highest value, this one keeps a sorted list of the offsets that are taken. Spans that touch are
 * merged, so a query steps over a solid stack of pieces at once. */
#include <string.h>

#include "planner/passes.h"

enum { STEPS_PER_LIST = 10, STEPS_PER_SPAN = 3, MOST_LISTS = 3 * 32 };

struct span {
    int64_t bottom, top;
};

struct spans {
    struct span *all;
    int32_t count, capacity;
};

bool obstacles_init(struct obstacles *set, const struct part *part, struct meter *meter) {
    int32_t leaves = part->end - part->first, longest = 1;
    for (const struct piece *piece = pieces_of(part, 0); piece < pieces_of(part, part->count);
         piece++)
        longest = (int32_t)max64(longest, piece->end - piece->first);
    /* No piece covers a node that is wider than the longest piece, so those are never used. */
    int32_t levels = (int32_t)floor_log2((size_t)longest) + 1;
    struct spans *lists = calloc(4 * (size_t)leaves, sizeof *lists);
    *set = (struct obstacles){
        part, fixed_items(part), leaves, levels, lists, lists ? lists + 2 * leaves : NULL, meter};
    return lists && set->fixed;
}

void obstacles_destroy(struct obstacles *set) {
    for (size_t list = 0; set->covering && list < 4 * (size_t)set->leaves; list++)
        free(set->covering[list].all);
    free(set->covering);
    free(set->fixed);
}

enum outcome obstacles_reset(struct obstacles *set, int64_t *offsets) {
    for (size_t list = 0; list < 4 * (size_t)set->leaves; list++)
        set->covering[list].count = 0;
    enum outcome outcome = FOUND;
    for (int32_t k = 0; outcome == FOUND && k < set->part->fixed_count; k++) {
        int32_t index = set->fixed[k];
        offsets[index] = set->part->items[index].fixed_offset;
        outcome = obstacles_add(set, index, offsets[index]);
    }
    return outcome;
}

/* Collects the lists of `on_path` for the nodes above the piece's first section, and those of
 * `on_cover` for the nodes that together cover the piece. Returns how many there are. */
static int collect(const struct obstacles *set, const struct piece *piece, struct spans *on_path,
                   struct spans *on_cover, struct spans **lists) {
    int32_t left = piece->first - set->part->first + set->leaves;
    int32_t right = piece->end - set->part->first + set->leaves, count = 0;
    for (int32_t level = 0; level < set->levels && left >> level; level++)
        lists[count++] = &on_path[left >> level];
    for (; left < right; left = (left + 1) / 2, right /= 2) {
        if (left % 2)
            lists[count++] = &on_cover[left];
        if (right % 2)
            lists[count++] = &on_cover[right - 1];
    }
    set->meter->steps += STEPS_PER_LIST * count;
    return count;
}

/* The index of the first span that ends above `offset`. Most offsets are above them all. */
static int32_t first_above(const struct spans *list, int64_t offset) {
    int32_t low = 0, high = list->count;
    if (!high || list->all[high - 1].top <= offset)
        return high;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (list->all[middle].top > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool insert(struct spans *list, struct span span) {
    int32_t from = first_above(list, span.bottom - 1), to = from;
    for (; to < list->count && list->all[to].bottom <= span.top; to++)
        span = (struct span){min64(span.bottom, list->all[to].bottom),
                             max64(span.top, list->all[to].top)};
    if (from == to && list->count == list->capacity) {
        struct span *longer = realloc(list->all, (2 * (size_t)list->count + 1) * sizeof *longer);
        if (!longer)
            return false;
        list->all = longer;
        list->capacity = 2 * list->count + 1;
    }
    memmove(list->all + from + 1, list->all + to, (size_t)(list->count - to) * sizeof span);
    list->all[from] = span;
    list->count += 1 - (to - from);
    return true;
}

enum outcome obstacles_add(struct obstacles *set, int32_t index, int64_t offset) {
    for (const struct piece *piece = pieces_of(set->part, index);
         piece < pieces_of(set->part, index + 1); piece++) {
        struct spans *lists[MOST_LISTS];
        struct span span = {offset + piece->bottom, offset + piece->padded_top};
        for (int count = collect(set, piece, set->starting, set->covering, lists); count--;) {
            if (!insert(lists[count], span))
                return TOO_LARGE;
            set->meter->steps += STEPS_PER_LIST;
        }
    }
    return must_stop(set->meter) ? UNDECIDED : FOUND;
}

/* Goes round the lists and steps over what is in the way, until a whole round moves nothing. */
static int64_t clear_piece(struct obstacles *set, const struct item *item,
                           const struct piece *piece, int64_t offset) {
    struct spans *lists[MOST_LISTS];
    struct {
        const struct span *next, *end;
    } rest[MOST_LISTS];
    int count = 0;
    for (int k = collect(set, piece, set->covering, set->starting, lists); k--;) {
        int32_t next = first_above(lists[k], offset + piece->bottom);
        if (next < lists[k]->count) {
            rest[count].next = lists[k]->all + next;
            rest[count++].end = lists[k]->all + lists[k]->count;
        }
    }
    int64_t visits = 0;
    for (int64_t before = -1; before != offset; visits += count) {
        before = offset;
        for (int k = 0; k < count; k++)
            for (; rest[k].next < rest[k].end && rest[k].next->bottom < offset + piece->padded_top;
                 rest[k].next++, visits++)
                if (rest[k].next->top > offset + piece->bottom)
                    offset = aligned(item, rest[k].next->top - piece->bottom);
    }
    set->meter->steps += STEPS_PER_SPAN * visits;
    return offset;
}

int64_t lowest_clear_offset(struct obstacles *set, int32_t index, int64_t offset) {
    const struct item *item = &set->part->items[index];
    const struct piece *pieces = pieces_of(set->part, index);
    int64_t count = pieces_of(set->part, index + 1) - pieces;
    offset = aligned(item, offset);
    for (int64_t next = 0, clear = 0; clear < count; next = (next + 1) % count) {
        int64_t higher = clear_piece(set, item, &pieces[next], offset);
        clear = higher == offset ? clear + 1 : 1;
        offset = higher;
    }
    return offset;
}
