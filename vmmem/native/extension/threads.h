/* What differs between Python with the GIL and free-threaded Python. */
#pragma once

#include <Python.h>

/* Between LOCK(object) and UNLOCK(), which open and close a C block, no other thread is between
 * them for the same object. With the GIL that is true already, so they cost nothing.
 *
 * Python gives up both the GIL and this lock whenever the thread waits or runs Python code. The
 * code between them must therefore not take a second lock, raise, create an object that the
 * collector tracks, or drop what may be the last reference to an arbitrary object. */
#ifdef Py_GIL_DISABLED
#define FREE_THREADED 1
#define LOCK(object) Py_BEGIN_CRITICAL_SECTION((PyObject *)(object))
#define UNLOCK() Py_END_CRITICAL_SECTION()
#else
#define FREE_THREADED 0
#define LOCK(object) {
#define UNLOCK() }
#endif

/* A new reference, or NULL. An exception is set only if the key cannot be hashed or compared. A
 * borrowed reference would not do: without the GIL, another thread could drop it at any time. */
static inline PyObject *dict_get(PyObject *dict, PyObject *key) {
#if FREE_THREADED
    PyObject *value;
    PyDict_GetItemRef(dict, key, &value);
    return value;
#else
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}
