#include "support/system_files.h"

#include <stdio.h>
#include <string.h>

bool read_first_line(const char *path, char *line, size_t capacity) {
    FILE *file = fopen(path, "re");
    bool read = file && fgets(line, (int)capacity, file);
    if (file)
        fclose(file);
    if (!read)
        *line = '\0';
    return read;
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
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    for (char line[128]; fgets(line, sizeof line, file);) {
        char *value = line;
        const char *name = strsep(&value, " ");
        for (size_t index = 0; value && names[index]; index++)
            if (strcmp(name, names[index]) == 0)
                values[index] = parse_number(value, values[index]);
    }
    fclose(file);
}
