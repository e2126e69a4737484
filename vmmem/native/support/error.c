#include "support/error.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "support/base.h"

enum { MESSAGE_BYTES = 512 + LONGEST_SUMMARY };

static THREAD_LOCAL vmmem_status last_status;

/* The text is on the heap because thread-local space is scarce; see THREAD_LOCAL. */
static pthread_key_t message_key;
static bool have_message_key;

__attribute__((constructor)) static void create_message_key(void) {
    have_message_key = pthread_key_create(&message_key, free) == 0;
}

static char *existing_message(void) {
    return have_message_key ? pthread_getspecific(message_key) : NULL;
}

static char *message_buffer(void) {
    char *message = existing_message();
    if (message || !have_message_key)
        return message;
    message = malloc(MESSAGE_BYTES);
    if (message && pthread_setspecific(message_key, message) != 0) {
        free(message);
        return NULL;
    }
    return message;
}

vmmem_status fail(vmmem_status status, const char *format, ...) {
    char *message = message_buffer();
    if (message) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(message, MESSAGE_BYTES, format, arguments);
        va_end(arguments);
    }
    return last_status = status;
}

vmmem_status fail_bookkeeping(void) {
    return fail(VMMEM_OUT_OF_MEMORY, "out of host memory for vmmem's own bookkeeping");
}

vmmem_status fail_not_in_a_block(const void *ptr) {
    return fail(VMMEM_INVALID_POINTER, "ptr %p is not in a live block of this allocator", ptr);
}

vmmem_status vmmem_last_status(void) { return last_status; }

const char *vmmem_last_error(void) {
    if (last_status == VMMEM_OK)
        return "";
    const char *message = existing_message();
    return message ? message : "a call failed, and there was no memory left to describe why";
}

void vmmem_clear_error(void) { last_status = VMMEM_OK; }
