#include "origins/origin.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "support/error.h"
#include "support/os.h"

/* vmmem/lifetimes/stacks.py has the same text. */
static const char NATIVE_THREAD[] = "<native thread>";

/* ---- Labels ---- */

static pthread_key_t label_key;
static bool have_label_key;

__attribute__((constructor)) static void create_label_key(void) {
    have_label_key = pthread_key_create(&label_key, free) == 0;
}

const char *label_of_this_thread(void) {
    return have_label_key ? pthread_getspecific(label_key) : NULL;
}

vmmem_status vmmem_set_label(const char *label) {
    char *old = (char *)label_of_this_thread(), *copy = label ? strdup(label) : NULL;
    if ((label && !copy) || !have_label_key || pthread_setspecific(label_key, copy) != 0) {
        free(copy);
        return fail_bookkeeping();
    }
    free(old);
    return VMMEM_OK;
}

/* ---- Whose a file is ---- */

static _Atomic(const char *) package_folder;

vmmem_status vmmem_stacks_hide(const char *folder) {
    const char *none = NULL;
    char *copy = strdup(folder);
    if (!copy)
        return fail_bookkeeping();
    if (!atomic_compare_exchange_strong(&package_folder, &none, copy))
        free(copy);
    return VMMEM_OK;
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* Reports use the same rule, and a test compares the two. */
enum file_owner owner_of_file(const char *file) {
    static const char *const marks[] = {"/site-packages/", "/dist-packages/", "/lib/python3",
                                        "/lib64/python3"};
    const char *folder = package_folder;
    if (folder && starts_with(file, folder))
        return FILE_OF_VMMEM;
    for (size_t index = 0; index < sizeof marks / sizeof *marks; index++)
        if (strstr(file, marks[index]))
            return FILE_OF_LIBRARY;
    return starts_with(file, "<frozen ") ? FILE_OF_LIBRARY : FILE_OF_USER;
}

/* ---- Places ---- */

bool native_thread_place(struct place *place) {
    if (os_is_main_thread())
        return false;
    place->line = 0;
    strcpy(place->file, NATIVE_THREAD);
    os_name_of_this_thread(place->function);
    return true;
}

/* The text is printed in terminals, where a control character in a name would act. It also goes
 * into other libraries' exceptions, and Python refuses one that has a lone surrogate. */
static void replace_controls(char *text) {
    for (unsigned char *byte = (unsigned char *)text; *byte; byte++) {
        if (byte[0] == 0xc2 && byte[1] >= 0x80 && byte[1] < 0xa0)
            byte[0] = byte[1] = '?';
        else if (byte[0] == 0xed && byte[1] >= 0xa0 && byte[2])
            byte[0] = byte[1] = byte[2] = '?';
        else if (*byte < ' ' || *byte == 0x7f)
            *byte = '?';
    }
}

/* At most `nbytes` of the end of some UTF-8, beginning with a whole character. */
static const char *end_of(const char *text, size_t nbytes) {
    text += saturating_sub(strlen(text), nbytes);
    while ((*text & 0xc0) == 0x80)
        text++;
    return text;
}

void describe_place(const char *file, uint32_t line, const char *function, char *text,
                    size_t size) {
    enum { PUNCTUATION_AND_LINE = 16 };
    ASSERT(size > 4 * PUNCTUATION_AND_LINE);
    function = end_of(function, size / 2);
    if (strcmp(file, NATIVE_THREAD) == 0)
        snprintf(text, size, "%s %s", file, function);
    else
        snprintf(text, size, "%s:%u in %s",
                 end_of(file, size - strlen(function) - PUNCTUATION_AND_LINE), line, function);
    replace_controls(text);
}

/* Returns false if the thread has no frame outside vmmem. */
static bool describe_python_caller(struct python_frame *frame, char *text, size_t size) {
    struct place place;
    bool found = false;
    for (enum file_owner owner = FILE_OF_VMMEM;
         owner != FILE_OF_USER && python_frames_next(frame);) {
        python_frame_place(frame, &place);
        owner = owner_of_file(place.file);
        if (owner == FILE_OF_USER || (owner == FILE_OF_LIBRARY && !found))
            describe_place(place.file, place.line, place.function, text, size);
        found |= owner != FILE_OF_VMMEM;
    }
    return found;
}

void describe_origin(char *text, size_t size) {
    struct python_frame frame;
    struct place place;
    snprintf(text, size, "an unknown place, in native code");
    if (python_frames_begin(&frame)) {
        if (!describe_python_caller(&frame, text, size) && native_thread_place(&place))
            describe_place(place.file, place.line, place.function, text, size);
        python_frames_end();
    }
    const char *label = label_of_this_thread();
    size_t used = strlen(text);
    if (label)
        snprintf(text + used, size - used, " (%s)", label);
    replace_controls(text + used);
}
