/* The calls in vmmem.h that keep a journal of an allocator. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "diagnostics/recording.h"
#include "journal/journal.h"
#include "support/error.h"

struct vmmem_journal {
    struct listener listener;
    struct journal_settings settings;
    char *trace_path, *journal_path; /* both NULL if the file has no name */
    /* These are read with no lock too. */
    atomic_uint generation; /* that of the process whose file this is */
    atomic_bool is_open, is_stopped;
    atomic_int error; /* why the file could not be made */
    struct journal journal;
};

static vmmem_journal *as_journal(struct listener *listener) {
    return container_of(listener, vmmem_journal, listener);
}

/* ---- Forks ----
 *
 * A child shares the mapping, and must not write to its parent's file. The layers' own `at_fork` is
 * skipped if an allocator was busy, so forks are counted here. */

static unsigned generation;

static void count_fork(void) { generation++; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

static bool has_own_file(const vmmem_journal *self) {
    return self->generation == generation && self->is_open;
}

static void close_file(vmmem_journal *self) {
    if (self->is_open)
        journal_close(&self->journal);
    self->is_open = false;
    free(self->trace_path);
    free(self->journal_path);
    self->trace_path = self->journal_path = NULL;
}

/* ---- Listening ---- */

static void open_file(vmmem_journal *self) {
    ASSERT(!self->is_open);
    self->error = journal_open(&self->journal, self->settings, self->journal_path);
    if (self->error)
        return;
    if (self->trace_path)
        os_write_new_file(self->trace_path, JOURNAL_NOTE);
    self->is_open = true;
}

static void hear(struct listener *listener, const void *ptr, size_t nbytes, size_t alignment) {
    vmmem_journal *self = as_journal(listener);
    if (unlikely(self->is_stopped))
        return;
    if (unlikely(self->generation != generation)) {
        close_file(self);
        self->error = 0;
        self->generation = generation;
    }
    if (unlikely(!self->is_open) && alignment && !self->error)
        open_file(self);
    if (self->is_open && alignment)
        journal_note_alloc(&self->journal, ptr, nbytes, alignment);
    else if (self->is_open)
        journal_note_free(&self->journal, ptr);
}

static bool is_up_to_date(const vmmem_journal *self) {
    return has_own_file(self) && !self->is_stopped &&
           !journal_file_header(&self->journal.file)->error;
}

static bool describe_block(struct listener *listener, const void *ptr, char *text, size_t size) {
    vmmem_journal *self = as_journal(listener);
    if (!is_up_to_date(self))
        return false;
    struct block_origin origin = journal_find_origin(&self->journal, ptr);
    *text = '\0';
    if (origin.holder)
        journal_describe_frame(&self->journal.file, origin.holder, text, size);
    size_t used = strlen(text);
    if (origin.label)
        snprintf(text + used, size - used, used ? " (%.*s)" : "%.*s", LABEL_BYTES_SHOWN,
                 origin.label);
    return *text;
}

static void describe_holder(const struct holder *holder, char *text, size_t size) {
    journal_describe_frame(holder->source, holder->frame, text, size);
}

static bool visit_holders(struct listener *listener, holder_visitor visit, void *context) {
    vmmem_journal *self = as_journal(listener);
    if (!self->settings.stacks || !is_up_to_date(self))
        return false;
    for_each_hashed(node, &self->journal.texts.frames) {
        const struct known_text *frame = container_of(node, struct known_text, node);
        visit(context, (struct holder){frame->live_bytes, frame->live_blocks, describe_holder,
                                       &self->journal.file, frame});
    }
    return true;
}

static const struct listener_ops journal_listener = {hear, describe_block, visit_holders};

/* ---- The calls ---- */

static vmmem_status prepare(vmmem_journal *self, const char *path, unsigned flags) {
    if (path && !(self->trace_path = strdup(path)))
        return fail_bookkeeping();
    if (path && asprintf(&self->journal_path, "%s" JOURNAL_SUFFIX, path) < 0) {
        self->journal_path = NULL;
        return fail_bookkeeping();
    }
    if (!(flags & VMMEM_JOURNAL_LAZY))
        open_file(self);
    if (!self->error)
        return VMMEM_OK;
    return fail(self->error == ENOMEM ? VMMEM_OUT_OF_MEMORY : VMMEM_INVALID_ARGUMENT,
                "cannot write %s: %s", path ? self->journal_path : "a temporary file for the trace",
                strerror(self->error));
}

vmmem_status vmmem_journal_start(vmmem_allocator *allocator, const char *path, size_t max_bytes,
                                 unsigned flags, vmmem_journal **journal) {
    TRY(check_max_bytes(max_bytes));
    if (flags & ~(VMMEM_JOURNAL_STACKS | VMMEM_JOURNAL_LAZY))
        return fail(VMMEM_INVALID_ARGUMENT, "flags has unknown bits: %#x", flags);
    vmmem_journal *self = calloc(1, sizeof *self);
    if (!self)
        return fail_bookkeeping();
    self->settings = (struct journal_settings){max_bytes, allocator->backend->min_alignment,
                                               flags & VMMEM_JOURNAL_STACKS};
    self->generation = generation;
    vmmem_status status = prepare(self, path, flags);
    if (status != VMMEM_OK) {
        close_file(self);
        free(self);
        return status;
    }
    listener_start(&self->listener, &journal_listener, allocator);
    *journal = self;
    return VMMEM_OK;
}

int vmmem_journal_open(vmmem_journal *journal, int *descriptor) {
    *descriptor = -1;
    if (has_own_file(journal))
        return mapped_file_copy_descriptor(&journal->journal.file.mapped, descriptor);
    return journal->generation == generation ? journal->error : 0;
}

void vmmem_journal_stop(vmmem_journal *journal) { journal->is_stopped = true; }

void vmmem_journal_end(vmmem_journal *journal) {
    listener_end(&journal->listener);
    if (has_own_file(journal))
        journal_mark_ended(&journal->journal);
    close_file(journal);
    free(journal);
}
