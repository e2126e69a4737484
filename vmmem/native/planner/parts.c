/* Splits a job into parts, and measures them. */
#include <string.h>

#include "planner/planner.h"

static bool has_gaps(const struct item *item, const struct piece *pieces, int64_t count) {
    ASSERT(count > 0 && pieces[0].first == item->first && pieces[count - 1].end == item->end);
    return count > 1 || pieces->bottom > 0 || pieces->top < item->size;
}

/* A new part begins at an item that starts after all earlier items have ended. */
struct part *split_into_parts(const struct job *job, size_t *count) {
    size_t needed = 0;
    for (int64_t index = 0, end = 0; index < job->count; index++) {
        needed += job->items[index].first >= end;
        end = max64(end, job->items[index].end);
    }
    struct part *parts = malloc(needed * sizeof *parts), *part = NULL;
    *count = 0;
    for (int64_t index = 0; parts && index < job->count; index++) {
        const struct item *item = &job->items[index];
        const int64_t *first_piece = &job->first_piece[index];
        ASSERT(item->size > 0 && item->padded_size >= item->size && item->alignment > 0);
        ASSERT(item->fixed_offset == NOT_FIXED ||
               aligned(item, item->fixed_offset) == item->fixed_offset);
        ASSERT(0 <= item->first && item->first < item->end);
        ASSERT(!index || item[-1].first <= item->first);
        if (!part || item->first >= part->end) {
            part = &parts[(*count)++];
            *part = (struct part){
                .items = item,
                .pieces = job->pieces,
                .first_piece = first_piece,
                .offsets = &job->offsets[index],
                .height = INT64_MAX,
                .first = item->first,
            };
        }
        part->count++;
        part->fixed_count += item->fixed_offset != NOT_FIXED;
        part->has_gaps |= has_gaps(item, job->pieces + *first_piece, first_piece[1] - *first_piece);
        part->end = (int32_t)max64(part->end, item->end);
    }
    return parts;
}

int64_t *section_loads(const struct part *part) {
    int32_t sections = part->end - part->first;
    int64_t *loads = calloc((size_t)sections + 1, sizeof *loads);
    if (!loads)
        return NULL;
    for (const struct piece *piece = pieces_of(part, 0); piece < pieces_of(part, part->count);
         piece++) {
        loads[piece->first - part->first] += piece->padded_top - piece->bottom;
        loads[piece->end - part->first] -= piece->padded_top - piece->bottom;
    }
    for (int32_t section = 1; section < sections; section++)
        loads[section] += loads[section - 1];
    return loads;
}

static int by_fixed_offset(const void *left, const void *right, void *context) {
    const struct item *items = context;
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    if (items[a].fixed_offset != items[b].fixed_offset)
        return items[a].fixed_offset < items[b].fixed_offset ? -1 : 1;
    return a - b;
}

int32_t *fixed_items(const struct part *part) {
    int32_t *fixed = malloc(((size_t)part->fixed_count + 1) * sizeof *fixed), count = 0;
    if (!fixed)
        return NULL;
    for (int32_t index = 0; count < part->fixed_count; index++)
        if (part->items[index].fixed_offset != NOT_FIXED)
            fixed[count++] = index;
    qsort_r(fixed, (size_t)count, sizeof *fixed, by_fixed_offset, (void *)part->items);
    return fixed;
}

/* The pieces of one section must be stacked, and all but the top one need their padding. So the
 * section needs at least its padded load, less the largest padding. No plan ends below the end of
 * an item at its lowest offset either. */
bool raise_load_bound(struct job *job, const struct part *part) {
    struct range_max padding;
    int64_t *loads = section_loads(part), bound = job->load_bound;
    if (!loads || !range_max_init(&padding, part)) {
        free(loads);
        return false;
    }
    for (const struct item *item = part->items; item < part->items + part->count; item++)
        bound = max64(bound, max64(item->fixed_offset, 0) + item->size);
    for (const struct piece *piece = pieces_of(part, 0); piece < pieces_of(part, part->count);
         piece++)
        if (piece->padded_top > piece->top)
            range_max_raise(&padding, piece->first, piece->end, piece->padded_top - piece->top);
    for (int32_t section = part->first; section < part->end; section++) {
        int64_t load = loads[section - part->first];
        if (load > bound)
            bound = max64(bound, load - range_max_query(&padding, section, section + 1));
    }
    job->proved_bound = job->load_bound = bound;
    range_max_destroy(&padding);
    free(loads);
    return true;
}

int64_t height_of(const struct part *part, const int64_t *offsets) {
    int64_t height = 0;
    for (int32_t index = 0; index < part->count; index++)
        if (part->items[index].fixed_offset == NOT_FIXED)
            height = max64(height, offsets[index] + part->items[index].size);
    return height;
}

int64_t keep_if_lower(struct part *part, const int64_t *offsets) {
    int64_t height = height_of(part, offsets);
    if (height < part->height) {
        part->height = height;
        memcpy(part->offsets, offsets, (size_t)part->count * sizeof *offsets);
    }
    return height;
}
