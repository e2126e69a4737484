/* Reading the small text files in which Linux describes itself.
 *
 * This avoids stdio. It runs under a pool's lock, and stdio has locks of its own, under which it
 * may call malloc and so wait for that pool. It can be used in a signal handler too. */
#pragma once

#include "support/base.h"

enum { LINE_BYTES = 2048 };

struct line_reader {
    int file;
    size_t start, end; /* of the text that has been read but not yet returned */
    char text[LINE_BYTES];
};

/* A file that cannot be opened has no lines. */
void lines_open(struct line_reader *reader, const char *path);
void lines_close(struct line_reader *reader);

/* The next line, without its end, or NULL. One that is too long comes in pieces. */
char *lines_next(struct line_reader *reader);

/* On failure, stores an empty line. */
bool read_first_line(const char *path, char *line, size_t capacity);

/* The number that a file starts with, or `fallback`. */
size_t read_number(const char *path, size_t fallback);

/* For a file with lines such as "name 123". `names` ends with NULL. Stores the number of each name
 * that the file has, and leaves the other values alone. */
void read_fields(const char *path, const char *const *names, size_t *values);
