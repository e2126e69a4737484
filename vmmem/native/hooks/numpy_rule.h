/* NumPy asks for huge pages for arrays from 4 MiB up, unless NUMPY_MADVISE_HUGEPAGE or a call has
 * switched that off. Its hook follows the same rule, and so do the blocks made from Python. */
#pragma once

#include <Python.h>

#include "vmmem.h"

#define NUMPY_HUGE_MIN ((size_t)4 << 20)

/* `is_on` is vmmem.numpy_rule.huge_page_switch. Its C function is called directly, because an
 * exception may be set, and because no Python code may run. */
static inline unsigned numpy_huge_page_flag(PyObject *is_on, size_t nbytes) {
    if (nbytes < NUMPY_HUGE_MIN || is_on == Py_None)
        return 0;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *answer = PyCFunction_GetFunction(is_on)(PyCFunction_GetSelf(is_on), NULL);
    unsigned flag = answer == Py_True ? VMMEM_DENSE : 0;
    Py_XDECREF(answer);
    PyGILState_Release(gil);
    return flag;
}
