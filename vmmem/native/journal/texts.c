#include "journal/texts.h"

#include "origins/origin.h"
#include "support/fingerprint.h"

/* Each known text takes about 70 bytes of memory. Real programs have some thousands. */
enum { MOST_KNOWN_TEXTS = 1 << 18 };
#define MOST_STACK_BYTES (256 * MIB)

enum { LONGEST_LABEL = 60000 };

/* ---- The file ---- */

static struct text_record *text_at(const struct journal_file *file, uint32_t number) {
    ASSERT(number);
    return journal_file_at(file, (size_t)number * TEXT_UNIT);
}

/* Returns the new text's number, or 0. A NUL follows it, since chunks begin as zeros. */
static uint32_t append(struct journal_texts *texts, struct journal_file *file, const void *bytes,
                       size_t nbytes) {
    size_t size = align_up(sizeof(struct text_record) + nbytes + 1, TEXT_UNIT);
    ASSERT(size <= CHUNK_BYTES - CHUNK_HEADER_BYTES);
    if (size > texts->end - texts->next) {
        bool has_numbers = (file->mapped.size + CHUNK_BYTES) / TEXT_UNIT <= UINT32_MAX;
        size_t room = has_numbers ? journal_file_add_chunk(file, CHUNK_TEXTS) : 0;
        if (!room)
            return 0;
        texts->next = room;
        texts->end = room + CHUNK_BYTES - CHUNK_HEADER_BYTES;
    }
    uint32_t number = (uint32_t)(texts->next / TEXT_UNIT);
    struct text_record *record = text_at(file, number);
    record->nbytes = (uint32_t)nbytes;
    memcpy(record->bytes, bytes, nbytes);
    texts->next += size;
    journal_file_wrote(file, size);
    return number;
}

/* ---- Labels ---- */

uint32_t journal_store_label(struct journal_texts *texts, struct journal_file *file,
                             size_t most_bytes) {
    const char *label = label_of_this_thread();
    if (!label)
        return 0;
    size_t length = strnlen(label, LONGEST_LABEL);
    uint64_t fingerprint = fingerprint_bytes(label, length);
    /* With a choice of two entries, two labels that alternate do not keep displacing each other. */
    struct recent_label *pair = &texts->recent_labels[fingerprint % (RECENT_LABELS / 2) * 2];
    for (int way = 0; way < 2; way++)
        if (pair[way].number && pair[way].fingerprint == fingerprint)
            return pair[way].number;
    if (texts->label_bytes + length > most_bytes)
        return 0;
    texts->label_bytes += length + TEXT_UNIT;
    pair[1] = pair[0];
    pair[0] = (struct recent_label){fingerprint, append(texts, file, label, length)};
    return pair[0].number;
}

const char *journal_label_text(const struct journal_file *file, uint32_t number) {
    return text_at(file, number)->bytes;
}

/* ---- Frames and stacks ---- */

static struct known_text *find(const struct hash_table *table, uint64_t fingerprint) {
    struct hash_node *node = hash_table_find(table, fingerprint);
    return node ? container_of(node, struct known_text, node) : NULL;
}

static bool has_room(const struct journal_texts *texts) {
    return texts->frames.count + texts->stacks.count < MOST_KNOWN_TEXTS &&
           texts->stack_bytes < MOST_STACK_BYTES;
}

static struct known_text *add(struct journal_texts *texts, struct journal_file *file,
                              struct hash_table *table, uint64_t fingerprint, const void *bytes,
                              size_t nbytes) {
    struct known_text *known = has_room(texts) ? calloc(1, sizeof *known) : NULL;
    if (!known || !hash_table_prepare(table) ||
        !(known->number = append(texts, file, bytes, nbytes))) {
        free(known);
        return NULL;
    }
    texts->stack_bytes += nbytes;
    known->node.key = fingerprint;
    hash_table_add(table, &known->node);
    return known;
}

static struct known_text *store_frame(struct journal_texts *texts, struct journal_file *file,
                                      const struct place *place) {
    char bytes[sizeof *place], *end = mempcpy(bytes, &place->line, sizeof place->line);
    end = stpcpy(stpcpy(end, place->file) + 1, place->function) + 1;
    size_t nbytes = (size_t)(end - bytes);
    uint64_t fingerprint = fingerprint_bytes(bytes, nbytes);
    struct known_text *frame = find(&texts->frames, fingerprint);
    return frame ? frame : add(texts, file, &texts->frames, fingerprint, bytes, nbytes);
}

void journal_describe_frame(const struct journal_file *file, const struct known_text *frame,
                            char *text, size_t size) {
    const char *bytes = text_at(file, frame->number)->bytes, *name = bytes + sizeof(uint32_t);
    describe_place(name, *(const uint32_t *)bytes, name + strlen(name) + 1, text, size);
}

/* The stack is the first `depth` of the frame numbers. */
static struct known_text *add_stack(struct journal_texts *texts, struct journal_file *file,
                                    uint64_t fingerprint, size_t depth, struct known_text *holder) {
    struct known_text *stack = add(texts, file, &texts->stacks, fingerprint, texts->frame_numbers,
                                   depth * sizeof *texts->frame_numbers);
    if (stack)
        stack->holder = holder;
    return stack;
}

static NOINLINE struct known_text *store_new_stack(struct journal_texts *texts,
                                                   struct journal_file *file, uint64_t fingerprint,
                                                   struct python_frame frame) {
    struct known_text *users = NULL, *innermost = NULL;
    size_t depth = 0;
    for (size_t seen = 0; seen < DEEPEST_STACK && python_frames_next(&frame); seen++) {
        struct place place;
        python_frame_place(&frame, &place);
        enum file_owner owner = owner_of_file(place.file);
        if (owner == FILE_OF_VMMEM)
            continue;
        struct known_text *stored = store_frame(texts, file, &place);
        if (!stored)
            return NULL;
        texts->frame_numbers[depth++] = stored->number;
        innermost = innermost ? innermost : stored;
        users = !users && owner == FILE_OF_USER ? stored : users;
    }
    return add_stack(texts, file, fingerprint, depth, users ? users : innermost);
}

static NOINLINE struct known_text *store_native_stack(struct journal_texts *texts,
                                                      struct journal_file *file) {
    struct place place;
    struct known_text *frame =
        native_thread_place(&place) ? store_frame(texts, file, &place) : NULL;
    if (!frame)
        return NULL;
    struct known_text *stack = find(&texts->stacks, frame->node.key);
    texts->frame_numbers[0] = frame->number;
    return stack ? stack : add_stack(texts, file, frame->node.key, 1, frame);
}

static struct known_text *store_python_stack(struct journal_texts *texts, struct journal_file *file,
                                             struct python_frame start) {
    uint64_t fingerprint = 0;
    size_t depth = 0;
    for (struct python_frame frame = start; depth < DEEPEST_STACK && python_frames_next(&frame);
         depth++)
        fingerprint = fingerprint_words(fingerprint, python_frame_fingerprint(&frame));
    if (!depth)
        return store_native_stack(texts, file);
    struct known_text *stack = find(&texts->stacks, fingerprint);
    return stack || !has_room(texts) ? stack : store_new_stack(texts, file, fingerprint, start);
}

struct known_text *journal_store_stack(struct journal_texts *texts, struct journal_file *file) {
    struct python_frame start;
    if (!python_frames_begin(&start))
        return NULL;
    struct known_text *stack = store_python_stack(texts, file, start);
    python_frames_end();
    return stack;
}

void journal_texts_destroy(struct journal_texts *texts) {
    struct hash_table *tables[] = {&texts->frames, &texts->stacks};
    for (int index = 0; index < 2; index++) {
        for_each_hashed(node, tables[index]) { free(container_of(node, struct known_text, node)); }
        hash_table_destroy(tables[index]);
    }
}
