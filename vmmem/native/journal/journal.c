#include "journal/journal.h"

#include <errno.h>
#include <string.h>
#include <time.h>

#define LEAST_LABEL_BYTES (16 * MIB)

/* What memory holds of a record in the table. The node's key is the block's address. */
struct entry {
    struct hash_node node;
    size_t offset;
    struct known_text *holder;
};

/* The entries of one chunk. */
struct entry_group {
    struct entry_group *next;
    struct entry entries[RECORDS_PER_CHUNK];
};

/* ---- Time ---- */

static uint64_t microseconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

/* The wall clock itself can be set back. */
static uint64_t wall_time(const struct journal *journal) {
    return microseconds_on(CLOCK_BOOTTIME) + journal->clock_offset;
}

/* ---- Writing ---- */

static struct journal_header *header_of(const struct journal *journal) {
    return journal_file_header(&journal->file);
}

static struct block_record *record_at(const struct journal *journal, size_t offset) {
    return journal_file_at(&journal->file, offset);
}

/* A reader that finds this value finds all earlier stores, and none of the later ones without it.
 */
static void publish(uint64_t *field, uint64_t value) {
    __atomic_store_n(field, value, __ATOMIC_RELEASE);
#ifndef __SANITIZE_THREAD__ /* which cannot follow fences */
    atomic_thread_fence(memory_order_release);
#endif
}

static void write_record(struct journal *journal, size_t offset, struct block_record record) {
    uint64_t words[sizeof record / sizeof(uint64_t)], sum = 1;
    record.check = 0;
    memcpy(words, &record, sizeof record);
    for (size_t index = 0; index < sizeof words / sizeof *words; index++)
        sum = (sum + words[index]) * UINT64_C(0x9e3779b97f4a7c15);
    record.check = (uint32_t)(sum >> 32);
    *record_at(journal, offset) = record;
    journal_file_wrote(&journal->file, sizeof record);
}

static void end_step(struct journal *journal, uint64_t time) {
    struct journal_header *header = header_of(journal);
    header->latest_time = time;
    publish(&header->steps, header->steps + 1);
}

/* After one event is lost it takes no more, so that none is missing between two that it holds. */
static bool has_failed(struct journal *journal) {
    struct journal_header *header = header_of(journal);
    if (unlikely(header->error))
        header->events_too_late++;
    return header->error;
}

/* ---- The table ---- */

static void push(struct entry_list *list, struct entry *entry) {
    entry->node.next = list->first;
    list->last = list->first ? list->last : &entry->node;
    list->first = &entry->node;
}

static int add_table_chunk(struct journal *journal) {
    struct entry_group *group = malloc(sizeof *group);
    size_t start = group ? journal_file_add_chunk(&journal->file, CHUNK_TABLE) : 0;
    if (!start) {
        int error = group ? journal->file.error : ENOMEM;
        free(group);
        return error;
    }
    group->next = journal->groups;
    journal->groups = group;
    for (size_t index = RECORDS_PER_CHUNK; index--;) {
        group->entries[index].offset = start + index * sizeof(struct block_record);
        push(&journal->spare, &group->entries[index]);
    }
    return 0;
}

/* NULL if there is no room, which stops the journal. */
static struct entry *take_spare_entry(struct journal *journal) {
    int error = !hash_table_prepare(&journal->live) ? ENOMEM
                : journal->spare.first              ? 0
                                                    : add_table_chunk(journal);
    if (unlikely(error)) {
        header_of(journal)->events_too_late = 1;
        header_of(journal)->error = (uint64_t)error;
        return NULL;
    }
    struct hash_node *node = journal->spare.first;
    journal->spare.first = node->next;
    return container_of(node, struct entry, node);
}

static struct entry *find_live(const struct journal *journal, const void *ptr) {
    struct hash_node *node = hash_table_find(&journal->live, (uintptr_t)ptr);
    return node ? container_of(node, struct entry, node) : NULL;
}

/* The freed blocks of the last peak are not live at this one, so their records may be replaced. */
static void note_new_peak(struct journal *journal, uint64_t step) {
    journal->peak_bytes = journal->live_bytes;
    publish(&header_of(journal)->peak_step, step);
    if (!journal->at_peak.first)
        return;
    journal->at_peak.last->next = journal->spare.first;
    journal->spare.first = journal->at_peak.first;
    journal->at_peak.first = NULL;
}

/* ---- The ring ---- */

static struct chunk_header *chunk_before(const struct journal *journal, size_t first_record) {
    return journal_file_at(&journal->file, first_record - CHUNK_HEADER_BYTES);
}

/* Returns 0 if the file cannot grow. */
static size_t next_ring_chunk(struct journal *journal) {
    size_t next = chunk_before(journal, journal->ring_chunk)->next_in_ring;
    if (!next && (next = journal_file_add_chunk(&journal->file, CHUNK_RING)))
        chunk_before(journal, journal->ring_chunk)->next_in_ring = next;
    return next;
}

static void advance_in_ring(struct journal *journal) {
    size_t index = ++journal->ring_index;
    if (index < journal->ring_capacity && index % RECORDS_PER_CHUNK == 0 &&
        !(journal->ring_chunk = next_ring_chunk(journal)))
        journal->ring_capacity = index; /* On a full disk, the ring is as long as it is now. */
    if (index == journal->ring_capacity) {
        journal->ring_chunk = journal->ring_start;
        journal->ring_index = 0;
    }
}

static void add_to_ring(struct journal *journal, struct block_record record) {
    ASSERT(record.upper && journal->ring_index < journal->ring_capacity);
    size_t offset = journal->ring_chunk + journal->ring_index % RECORDS_PER_CHUNK * sizeof record;
    /* A record that was never written is not read, because that would cost a second page fault. */
    if (journal->blocks_allocated - journal->live.count > journal->ring_capacity)
        publish(&header_of(journal)->complete_from, record_at(journal, offset)->upper);
    write_record(journal, offset, record);
    advance_in_ring(journal);
}

/* ---- Events ---- */

static void end_block(struct journal *journal, struct entry *entry) {
    struct block_record record = *record_at(journal, entry->offset);
    record.upper = header_of(journal)->steps;
    record.upper_time = wall_time(journal);
    hash_table_remove(&journal->live, &entry->node);
    /* The copy comes first, so that the block is in the file even while its record is half written.
     */
    add_to_ring(journal, record);
    end_step(journal, record.upper_time);
    write_record(journal, entry->offset, record);

    bool was_at_peak = record.lower <= header_of(journal)->peak_step;
    push(was_at_peak ? &journal->at_peak : &journal->spare, entry);
    journal->live_bytes -= record.nbytes;
    if (entry->holder) {
        entry->holder->live_bytes -= record.nbytes;
        entry->holder->live_blocks--;
    }
}

void journal_note_free(struct journal *journal, const void *ptr) {
    struct entry *entry = has_failed(journal) ? NULL : find_live(journal, ptr);
    if (entry)
        end_block(journal, entry);
}

void journal_note_alloc(struct journal *journal, const void *ptr, size_t nbytes, size_t alignment) {
    if (has_failed(journal))
        return;
    ASSERT(!find_live(journal, ptr));
    struct entry *entry = take_spare_entry(journal);
    if (!entry)
        return;
    const struct journal_settings *settings = &journal->settings;
    struct known_text *stack =
        settings->stacks ? journal_store_stack(&journal->texts, &journal->file) : NULL;
    uint32_t label = journal_store_label(&journal->texts, &journal->file,
                                         max_size(settings->max_bytes, LEAST_LABEL_BYTES));
    struct block_record record = {
        .lower = header_of(journal)->steps,
        .nbytes = nbytes,
        .ordinal = journal->blocks_allocated++,
        .lower_time = wall_time(journal),
        .stack = stack ? stack->number : 0,
        .label = label,
        .alignment_log2 = alignment > settings->usual_alignment ? floor_log2(alignment) : 0,
    };
    write_record(journal, entry->offset, record);
    end_step(journal, record.lower_time);

    entry->node.key = (uintptr_t)ptr;
    hash_table_add(&journal->live, &entry->node);
    if ((entry->holder = stack ? stack->holder : NULL)) {
        entry->holder->live_bytes += nbytes;
        entry->holder->live_blocks++;
    }
    if ((journal->live_bytes += nbytes) > journal->peak_bytes)
        note_new_peak(journal, record.lower);
}

struct block_origin journal_find_origin(const struct journal *journal, const void *ptr) {
    const struct entry *entry = find_live(journal, ptr);
    if (!entry)
        return (struct block_origin){0};
    uint32_t label = record_at(journal, entry->offset)->label;
    return (struct block_origin){label ? journal_label_text(&journal->file, label) : NULL,
                                 entry->holder};
}

/* ---- Opening and closing ---- */

int journal_open(struct journal *journal, struct journal_settings settings, const char *path) {
    ASSERT(!journal->file.mapped.data);
    int error = journal_file_create(&journal->file, path);
    if (error)
        return error;
    journal->settings = settings;
    journal->clock_offset = microseconds_on(CLOCK_REALTIME) - microseconds_on(CLOCK_BOOTTIME);
    journal->ring_capacity = max_size(settings.max_bytes / sizeof(struct block_record), 1);
    journal->ring_start = journal->ring_chunk = journal_file_add_chunk(&journal->file, CHUNK_RING);
    header_of(journal)->latest_time = wall_time(journal);
    if ((error = journal->file.error)) {
        header_of(journal)->error = (uint64_t)error;
        journal_close(journal);
    }
    return error;
}

void journal_mark_ended(struct journal *journal) {
    if (!header_of(journal)->error)
        header_of(journal)->latest_time = wall_time(journal);
    publish(&header_of(journal)->ended, true);
}

void journal_close(struct journal *journal) {
    ASSERT(journal->file.mapped.data);
    mapped_file_close(&journal->file.mapped);
    journal_texts_destroy(&journal->texts);
    hash_table_destroy(&journal->live);
    for (struct entry_group *group = journal->groups, *next; group; group = next) {
        next = group->next;
        free(group);
    }
    memset(journal, 0, sizeof *journal);
}
