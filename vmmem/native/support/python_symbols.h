/* The library also serves programs that have no Python, so it takes Python's symbols weakly. They
 * are NULL in such a process, and `&Py_Version` is NULL before Python 3.11 too. */
#pragma once

#define FROM_PYTHON extern __attribute__((weak, visibility("default")))

FROM_PYTHON const unsigned long Py_Version;
FROM_PYTHON int Py_IsInitialized(void);
