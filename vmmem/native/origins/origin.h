/* A block's origin is the label and the Python stack of the thread that allocates it. Traces, debug
 * mode and summaries all take it from here. */
#pragma once

#include "origins/python_frames.h"

/* NULL if it has none. */
const char *label_of_this_thread(void);

enum file_owner { FILE_OF_VMMEM, FILE_OF_LIBRARY, FILE_OF_USER };

/* Frames in vmmem's own files are left out of stacks. A block is put down to its innermost frame in
 * a file of the user's, or else to its innermost frame. */
enum file_owner owner_of_file(const char *file);

/* For a thread with no Python frames: gives a place that names it as a native thread. Returns false
 * for the main thread, which is not a library's worker. */
bool native_thread_place(struct place *place);

/* Writes a place on one line, for people. If it is too long, its end is kept. */
void describe_place(const char *file, uint32_t line, const char *function, char *text, size_t size);

/* Writes the origin of a block that this thread is allocating, likewise. */
void describe_origin(char *text, size_t size);
