#include "manager/settings.h"

#include <string.h>

#include "support/base.h"
#include "support/error.h"

#define DIGITS "0123456789"
#define SPACES " \t\r\n"

enum { MOST_DIGITS = 20 };

/* A number such as 1.5, as whole + fraction / scale. strtod would round, and obey the locale. */
struct decimal {
    unsigned __int128 whole, fraction, scale;
};

/* Returns the text after the number, or NULL if there is no number. */
static const char *read_decimal(const char *text, struct decimal *number) {
    *number = (struct decimal){.scale = 1};
    text += strspn(text, SPACES);
    size_t digits = strspn(text, DIGITS);
    if (!digits || digits > MOST_DIGITS)
        return NULL;
    while (digits--)
        number->whole = 10 * number->whole + (unsigned)(*text++ - '0');
    if (*text != '.')
        return text;
    digits = strspn(++text, DIGITS);
    if (!digits || digits > MOST_DIGITS)
        return NULL;
    for (; digits--; number->scale *= 10)
        number->fraction = 10 * number->fraction + (unsigned)(*text++ - '0');
    return text;
}

static char lower(char letter) { return letter >= 'A' && letter <= 'Z' ? letter | 0x20 : letter; }

/* Whether the text is `word`, in any case, with nothing but spaces after it. */
static bool is_word(const char *text, const char *word) {
    for (; *word; word++)
        if (lower(*text++) != *word)
            return false;
    return !text[strspn(text, SPACES)];
}

/* The bytes in a unit, or 0. */
static uint64_t read_unit(const char *text) {
    static const char prefixes[] = "kmgt";
    if (is_word(text, "") || is_word(text, "b"))
        return 1;
    const char *prefix = strchr(prefixes, lower(*text++));
    uint64_t base = is_word(text, "") || is_word(text, "ib") ? 1024 : is_word(text, "b") ? 1000 : 0;
    uint64_t unit = prefix ? base : 0;
    for (; prefix && prefix > prefixes; prefix--)
        unit *= base;
    return unit;
}

vmmem_status vmmem_parse_size(const char *text, size_t *nbytes) {
    struct decimal number;
    const char *rest = read_decimal(text, &number);
    uint64_t unit = rest ? read_unit(rest + (*rest == ' ')) : 0;
    if (!unit)
        return fail(VMMEM_INVALID_ARGUMENT, "'%.80s' is not a size, such as 4096, 512MiB or 1.5GiB",
                    text);
    if (unit == 1 && number.fraction)
        return fail(VMMEM_INVALID_ARGUMENT, "'%s' is not a whole number of bytes", text);
    unsigned __int128 size = number.whole * unit + number.fraction * unit / number.scale;
    if (size > INT64_MAX)
        return fail(VMMEM_INVALID_ARGUMENT, "'%s' is too large", text);
    *nbytes = (size_t)size;
    return VMMEM_OK;
}

/* NULL if the variable is unset or empty. */
static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

static vmmem_status apply_cache_limit(vmmem_allocator *pool, const char *text) {
    size_t nbytes = VMMEM_UNLIMITED;
    if (!is_word(text, "none") && vmmem_parse_size(text, &nbytes) != VMMEM_OK)
        return fail(VMMEM_INVALID_ARGUMENT,
                    "VMMEM_CACHE_LIMIT must be a size, such as 512MiB, or none; got '%.80s'", text);
    vmmem_allocator_resize_cache(pool, nbytes);
    return VMMEM_OK;
}

static vmmem_status apply_decay(vmmem_allocator *pool, const char *text) {
    if (is_word(text, "none"))
        return vmmem_allocator_set_decay(pool, VMMEM_NO_DECAY);
    struct decimal seconds;
    const char *rest = read_decimal(text, &seconds);
    if (!rest || !is_word(rest, ""))
        return fail(VMMEM_INVALID_ARGUMENT,
                    "VMMEM_DECAY must be seconds, such as 0.5, or none; got '%.80s'", text);
    return vmmem_allocator_set_decay(pool, (double)seconds.whole +
                                               (double)seconds.fraction / (double)seconds.scale);
}

vmmem_status apply_environment(vmmem_allocator *pool) {
    const char *cache_limit = variable("VMMEM_CACHE_LIMIT"), *decay = variable("VMMEM_DECAY");
    if (cache_limit)
        TRY(apply_cache_limit(pool, cache_limit));
    return decay ? apply_decay(pool, decay) : VMMEM_OK;
}
