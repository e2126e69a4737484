/* Where each CPython keeps what python_frames.c reads, as offsets in bytes.
 *
 * Python's own functions for frames need the GIL, and allocate. Its internal headers would tie a
 * build to one version, whereas one build serves them all. A version's layout does not change
 * between its patch releases. tests/tracing/test_stacks.py compares this table with the headers of
 * the Python that runs it. */
#pragma once

#include <stdint.h>

struct python_layout {
    uint16_t minor;
    uint16_t object_header; /* 32 in a free-threaded build */
    /* In the thread's state. Before 3.13, a record on the C stack lies between it and the frame. */
    uint16_t c_frame, current_frame;
    /* In a frame. A free-threaded build runs a copy of the bytecode for each thread. */
    uint16_t previous, code, instruction, owner, copy_index;
    /* In a code object. */
    uint16_t filename, name, line_table, first_line, first_traceable, bytecode, copies;
    /* In a string: the lowest bit of its kind within its state, and its characters. */
    uint16_t kind_shift, ascii_characters, other_characters;
};

// clang-format off
static const struct python_layout PYTHON_LAYOUTS[] = {
    {11, 16,  56, 8,   48, 32, 56, 69, 0,   112, 120, 136, 72, 168, 184, 0,    2, 48, 72},
    {12, 16,  56, 0,   8,  0,  56, 70, 0,   112, 120, 136, 68, 176, 192, 0,    2, 40, 56},
    {13, 16,  0,  72,  8,  0,  56, 70, 0,   112, 120, 136, 68, 184, 200, 0,    2, 40, 56},
    {14, 16,  0,  72,  8,  0,  56, 74, 0,   112, 120, 136, 68, 192, 208, 0,    2, 40, 56},
    {14, 32,  0,  72,  8,  0,  56, 78, 72,  128, 136, 152, 84, 208, 232, 224,  8, 56, 72},
    {15, 16,  0,  72,  8,  0,  56, 74, 0,   112, 120, 136, 68, 192, 208, 0,    2, 40, 56},
};
// clang-format on
