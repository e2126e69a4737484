/* From Python 3.12, os.fork() warns if the process has other threads. It counts them in the parent
 * after the fork, when libvmmem would already have started its decay thread again. Some versions
 * count only after the hooks of os.register_at_fork, too. So the thread is paused before the fork,
 * and resumed by a pending call, which Python runs once os.fork() has returned. */
#include "extension.h"

#include <sys/syscall.h>
#include <unistd.h>

/* A pending call that finds itself in another hook is put off, but not for ever. */
enum { MOST_POSTPONEMENTS = 1 << 20 };

/* Only the main thread uses these. */
static size_t depth_of_fork, postponements;

/* Pending calls run on the main thread alone. A fork from any other is warned of anyway. */
static bool on_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

static size_t stack_depth(void) {
    size_t depth = 0;
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    for (; frame && frame != Py_None; depth++) {
        PyObject *caller = PyObject_GetAttrString(frame, "f_back");
        Py_DECREF(frame);
        frame = caller;
    }
    Py_XDECREF(frame);
    PyErr_Clear();
    return depth;
}

static int resume_after_fork(void *unused) {
    bool in_hook = stack_depth() > depth_of_fork && postponements++ < MOST_POSTPONEMENTS;
    if (!in_hook || Py_AddPendingCall(resume_after_fork, unused) != 0)
        vmmem_decay_resume();
    return 0;
}

PyObject *py_before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    if (on_main_thread())
        vmmem_decay_pause();
    Py_RETURN_NONE;
}

PyObject *py_after_fork_in_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    if (on_main_thread()) {
        depth_of_fork = stack_depth();
        postponements = 0;
        if (Py_AddPendingCall(resume_after_fork, NULL) != 0)
            vmmem_decay_resume();
    }
    Py_RETURN_NONE;
}
