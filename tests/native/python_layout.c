/* Prints the row of origins/python_layouts.h that one Python's own headers give. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <stddef.h>

#include "internal/pycore_frame.h"
#if PY_MINOR_VERSION >= 14
#include "internal/pycore_interpframe.h"
#endif

#define FRAME(field) offsetof(_PyInterpreterFrame, field)
#define CODE(field) offsetof(PyCodeObject, field)

int main(void) {
    PyASCIIObject string = {.state.kind = 1};
    unsigned state;
    memcpy(&state, &string.state, sizeof state);
    size_t row[] = {
        PY_MINOR_VERSION,
        sizeof(PyObject),
#if PY_MINOR_VERSION < 13
        offsetof(PyThreadState, cframe),
        offsetof(_PyCFrame, current_frame),
        FRAME(previous),
        FRAME(f_code),
        FRAME(prev_instr),
#else
        0,
        offsetof(PyThreadState, current_frame),
        FRAME(previous),
        FRAME(f_executable),
        FRAME(instr_ptr),
#endif
        FRAME(owner),
#ifdef Py_GIL_DISABLED
        FRAME(tlbc_index),
#else
        0,
#endif
        CODE(co_filename),
        CODE(co_name),
        CODE(co_linetable),
        CODE(co_firstlineno),
        CODE(_co_firsttraceable),
        CODE(co_code_adaptive),
#ifdef Py_GIL_DISABLED
        CODE(co_tlbc),
#else
        0,
#endif
        (size_t)__builtin_ctz(state),
        sizeof(PyASCIIObject),
        sizeof(PyCompactUnicodeObject),
    };
    for (size_t index = 0; index < sizeof row / sizeof *row; index++)
        printf("%s%zu", index ? "," : "", row[index]);
    return 0;
}
