/* A thread that is in native code cannot change its own frames, and no other thread does. Each
 * frame keeps its code object alive, and the parts of that which are read here never change. That
 * is why no GIL is needed. The one exception is Python's shutdown; see vmmem_stacks_end. */
#include "origins/python_frames.h"

#include <pthread.h>

#include "origins/python_layouts.h"
#include "support/fingerprint.h"
#include "support/os.h"
#include "support/python_symbols.h"
#include "vmmem.h"

FROM_PYTHON const char PyCode_Type[], PyType_Type[];
FROM_PYTHON void *PyGILState_GetThisThreadState(void);

/* These are the same in every layout. The offsets count from the end of an object's header. */
enum { OWNED_BY_GENERATOR = 1, OWNED_BY_INTERPRETER = 3 };
enum { TYPE = -8, LENGTH = 0, BYTES_DATA = 16, STRING_STATE = 16, BASIC_SIZE = 16 };
enum { STRING_KIND = 7, STRING_IS_COMPACT = 8, STRING_IS_ASCII = 16 };
enum { POINTER_TAGS = 3, INSTRUCTION_BYTES = 2 };

#define FIELD(type, object, offset) (*(type const *)((const char *)(object) + (offset)))

/* ---- Which Python this is ---- */

static const struct python_layout *layout;

/* A build with unusual options has other sizes, so the version alone is not trusted. */
static bool matches(const struct python_layout *candidate) {
    const char *fields = PyCode_Type + candidate->object_header;
    return Py_Version >> 16 == (0x300u | candidate->minor) &&
           FIELD(char *, fields, TYPE) == PyType_Type &&
           FIELD(size_t, fields, BASIC_SIZE) == candidate->bytecode;
}

bool vmmem_stacks_available(void) { return layout; }

/* ---- Python's shutdown ---- */

static atomic_uint readers;
static atomic_uintptr_t ending_thread; /* 0 until Python begins to shut down */

static void forget_readers(void) { readers = 0; }

__attribute__((constructor)) static void find_layout(void) {
    for (size_t index = 0; index < sizeof PYTHON_LAYOUTS / sizeof *PYTHON_LAYOUTS; index++)
        if (&Py_Version && matches(&PYTHON_LAYOUTS[index]))
            layout = &PYTHON_LAYOUTS[index];
    pthread_atfork(NULL, NULL, forget_readers);
}

/* Each side writes its own variable and then reads the other's, so one of them sees the other. */
void vmmem_stacks_end(void) {
    ending_thread = (uintptr_t)pthread_self();
    while (readers)
        os_sleep_briefly();
}

bool python_frames_begin(struct python_frame *frame) {
    if (!layout)
        return false;
    readers++;
    uintptr_t ending = ending_thread;
    if ((ending && ending != (uintptr_t)pthread_self()) || !Py_IsInitialized()) {
        python_frames_end();
        return false;
    }
    const char *holder = PyGILState_GetThisThreadState();
    if (holder && layout->c_frame)
        holder = FIELD(char *, holder, layout->c_frame);
    frame->caller = holder ? FIELD(char *, holder, layout->current_frame) : NULL;
    return true;
}

/* The count is already 0 if a signal handler has forked in between, and this is the child. */
void python_frames_end(void) {
    unsigned count = readers;
    while (count && !atomic_compare_exchange_weak(&readers, &count, count - 1))
        continue;
}

/* ---- Frames ---- */

static const char *bytecode_of(const char *record, const char *code) {
    int32_t copy = layout->copies ? FIELD(int32_t, record, layout->copy_index) : 0;
    if (!copy)
        return code + layout->bytecode;
    /* The list of copies begins with its length. */
    return FIELD(char *, FIELD(char *, code, layout->copies), (1 + copy) * sizeof(char *));
}

/* Like a traceback, this leaves out the interpreter's own frames, and those that have not begun. */
bool python_frames_next(struct python_frame *frame) {
    ASSERT(layout);
    for (const char *record; (record = frame->caller);) {
        frame->caller = FIELD(char *, record, layout->previous);
        char owner = FIELD(char, record, layout->owner);
        const char *code = (const char *)(FIELD(uintptr_t, record, layout->code) & ~POINTER_TAGS);
        if (owner >= OWNED_BY_INTERPRETER || !code ||
            FIELD(char *, code, layout->object_header + TYPE) != PyCode_Type)
            continue;
        ptrdiff_t index = (FIELD(char *, record, layout->instruction) - bytecode_of(record, code)) /
                          INSTRUCTION_BYTES;
        if (owner != OWNED_BY_GENERATOR && index < FIELD(int, code, layout->first_traceable))
            continue;
        frame->code = code;
        frame->instruction = index < 0 ? 0 : (size_t)index;
        return true;
    }
    return false;
}

/* ---- Strings and bytes ---- */

struct characters {
    const unsigned char *data;
    size_t count, width;
};

static struct characters string_at(const char *code, size_t offset) {
    const char *string = FIELD(char *, code, offset), *fields = string + layout->object_header;
    unsigned state = FIELD(unsigned, fields, STRING_STATE) >> layout->kind_shift;
    if (!(state & STRING_IS_COMPACT)) /* Only an instance of a subclass of str is not. */
        return (struct characters){(const unsigned char *)"?", 1, 1};
    size_t start = state & STRING_IS_ASCII ? layout->ascii_characters : layout->other_characters;
    return (struct characters){(const unsigned char *)string + start, FIELD(size_t, fields, LENGTH),
                               state & STRING_KIND};
}

static struct characters line_table_of(const char *code) {
    const char *fields = FIELD(char *, code, layout->line_table) + layout->object_header;
    return (struct characters){(const unsigned char *)fields + BYTES_DATA,
                               FIELD(size_t, fields, LENGTH), 1};
}

static uint64_t fingerprint_of(struct characters text) {
    return fingerprint_bytes(text.data, text.count * text.width);
}

/* A code object's address would be cheaper, but another one takes it once the first has died. */
uint64_t python_frame_fingerprint(const struct python_frame *frame) {
    const char *code = frame->code;
    uint64_t names = fingerprint_words(fingerprint_of(string_at(code, layout->filename)),
                                       fingerprint_of(string_at(code, layout->name)));
    uint64_t position =
        (uint64_t)FIELD(unsigned, code, layout->first_line) << 32 | frame->instruction;
    return fingerprint_words(names + fingerprint_of(line_table_of(code)), position);
}

static uint32_t character_at(struct characters text, size_t index) {
    ASSERT(index < text.count);
    uint32_t character = text.width == 1   ? text.data[index]
                         : text.width == 2 ? FIELD(uint16_t, text.data, 2 * index)
                                           : FIELD(uint32_t, text.data, 4 * index);
    return character ? character : '?';
}

static size_t utf8_bytes(uint32_t character) {
    return 1u + (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
}

/* A lone surrogate, which stands for an undecodable byte in a file's name, is written as any other
 * character is. */
static void encode_end(struct characters text, char *out, size_t room) {
    size_t first = text.count;
    for (size_t used = 1; first && (used += utf8_bytes(character_at(text, first - 1))) <= room;)
        first--;
    for (size_t index = first; index < text.count; index++) {
        uint32_t character = character_at(text, index);
        size_t following = utf8_bytes(character) - 1;
        *out++ = (char)(following ? 0xff80u >> following | character >> 6 * following : character);
        while (following--)
            *out++ = (char)(0x80 | (character >> 6 * following & 0x3f));
    }
    *out = '\0';
}

/* ---- Lines ----
 *
 * The table has an entry for each run of instructions. Only an entry's first byte has its top bit
 * set. That byte holds the length of the run, and the form of the entry. */

enum { ENTRY_START = 0x80, FORM_SAME_LINE = 10, FORM_NO_COLUMNS = 13, FORM_LONG = 14 };

/* Six bits in each byte, lowest first, with the sign in the lowest bit of all. */
static int64_t signed_number(const unsigned char *next, const unsigned char *end) {
    uint64_t bits = 0;
    for (unsigned shift = 0; next < end && shift < 36; shift += 6) {
        bits |= (uint64_t)(*next & 63) << shift;
        if (!(*next++ & 64))
            break;
    }
    return bits & 1 ? -(int64_t)(bits >> 1) : (int64_t)(bits >> 1);
}

static uint32_t line_of(const struct python_frame *frame) {
    struct characters table = line_table_of(frame->code);
    const unsigned char *end = table.data + table.count;
    int64_t line = FIELD(int, frame->code, layout->first_line);
    size_t covered = 0;
    for (const unsigned char *next = table.data; next < end && covered <= frame->instruction;) {
        unsigned byte = *next++, form = byte >> 3 & 15;
        if (!(byte & ENTRY_START))
            continue;
        covered += (byte & 7) + 1;
        if (form == FORM_NO_COLUMNS || form == FORM_LONG)
            line += signed_number(next, end);
        else if (form >= FORM_SAME_LINE && form < FORM_NO_COLUMNS)
            line += form - FORM_SAME_LINE;
    }
    return line < 0 ? 0 : (uint32_t)line;
}

void python_frame_place(const struct python_frame *frame, struct place *place) {
    place->line = line_of(frame);
    encode_end(string_at(frame->code, layout->filename), place->file, sizeof place->file);
    encode_end(string_at(frame->code, layout->name), place->function, sizeof place->function);
}
