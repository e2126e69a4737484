/* Reading the small text files in which Linux describes itself. */
#pragma once

#include "support/base.h"

/* Leaves `line` empty if it fails. */
bool read_first_line(const char *path, char *line, size_t capacity);

/* The number at the start of a file, or `fallback`. */
size_t read_number(const char *path, size_t fallback);

/* For a file of lines such as "name 123". `names` ends with NULL. The value of a name that the file
 * lacks is left as it was. */
void read_fields(const char *path, const char *const *names, size_t *values);
