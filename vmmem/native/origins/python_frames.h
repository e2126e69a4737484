/* Reads the calling thread's Python frames, innermost first.
 *
 * It runs no Python code, takes no lock and allocates nothing. So it can be used with or without
 * the GIL, under an allocator's lock, and inside a call of malloc that Python itself has made. */
#pragma once

#include "support/base.h"

struct python_frame {
    const char *code;   /* the code object */
    size_t instruction; /* the index of the one that is running */
    const char *caller; /* the interpreter's record of the next frame, or NULL */
};

/* A line of a program. The texts are UTF-8, and keep their ends if they are too long. */
struct place {
    uint32_t line;
    char file[1024], function[256];
};

/* If this returns true, call python_frames_end afterwards. */
bool python_frames_begin(struct python_frame *frame);
void python_frames_end(void);

/* Steps to the first frame, and then to each caller. Returns false after the last. */
bool python_frames_next(struct python_frame *frame);

/* Frames with equal fingerprints have the same place. This is much quicker than finding that. */
uint64_t python_frame_fingerprint(const struct python_frame *frame);

void python_frame_place(const struct python_frame *frame, struct place *place);
