#include "support/system_files.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

void lines_open(struct line_reader *reader, const char *path) {
    reader->file = open(path, O_RDONLY | O_CLOEXEC);
    reader->start = reader->end = 0;
}

void lines_close(struct line_reader *reader) {
    if (reader->file >= 0)
        close(reader->file);
}

/* Returns false at the end of the file, or if the buffer is full. */
static bool read_more(struct line_reader *reader) {
    memmove(reader->text, reader->text + reader->start, reader->end -= reader->start);
    reader->start = 0;
    size_t room = LINE_BYTES - 1 - reader->end;
    ssize_t count = reader->file < 0 ? 0 : read(reader->file, reader->text + reader->end, room);
    reader->end += count > 0 ? (size_t)count : 0;
    return count > 0;
}

char *lines_next(struct line_reader *reader) {
    char *newline;
    while (!(newline = memchr(reader->text + reader->start, '\n', reader->end - reader->start)) &&
           read_more(reader))
        continue;
    if (reader->start == reader->end)
        return NULL;
    char *line = reader->text + reader->start;
    size_t end = newline ? (size_t)(newline - reader->text) : reader->end;
    reader->text[end] = '\0';
    reader->start = end + (newline != NULL);
    return line;
}

bool read_first_line(const char *path, char *line, size_t capacity) {
    struct line_reader reader;
    lines_open(&reader, path);
    const char *first = lines_next(&reader);
    snprintf(line, capacity, "%s", first ? first : "");
    lines_close(&reader);
    return first;
}

static size_t parse_number(const char *text, size_t fallback) {
    char *end;
    size_t number = strtoull(text, &end, 10);
    return end == text ? fallback : number;
}

size_t read_number(const char *path, size_t fallback) {
    char line[64];
    read_first_line(path, line, sizeof line);
    return parse_number(line, fallback);
}

void read_fields(const char *path, const char *const *names, size_t *values) {
    struct line_reader reader;
    lines_open(&reader, path);
    for (char *value; (value = lines_next(&reader));) {
        const char *name = strsep(&value, " \t");
        for (size_t index = 0; value && names[index]; index++)
            if (strcmp(name, names[index]) == 0)
                values[index] = parse_number(value, values[index]);
    }
    lines_close(&reader);
}
