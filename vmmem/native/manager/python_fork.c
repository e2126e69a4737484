/* From Python 3.12, os.fork() warns if the process has other threads. It counts them in the parent
 * after the fork, when the decay thread would already be running again. Some versions count only
 * after the hooks of os.register_at_fork, too. So the thread is resumed by a pending call, which
 * Python runs once os.fork() has returned.
 *
 * This is here, and not in the extension, because the preloaded library serves programs that never
 * import vmmem. All the symbols are in Python's stable ABI. */
#include "manager/python_fork.h"

#include <stddef.h>

#include "support/os.h"
#include "support/python_symbols.h"
#include "vmmem.h"

FROM_PYTHON void *PyThreadState_GetDict(void); /* NULL if this thread may not call Python now */
FROM_PYTHON void *PyEval_GetFrame(void);
FROM_PYTHON void *PyObject_GetAttrString(void *object, const char *name);
FROM_PYTHON int Py_IsNone(void *object);
FROM_PYTHON void Py_DecRef(void *object);
FROM_PYTHON int Py_AddPendingCall(int (*call)(void *), void *argument);

enum { PYTHON_3_12 = 0x030c0000 };

/* A pending call that finds itself in a hook is put off, but not for ever. */
enum { MOST_POSTPONEMENTS = 1 << 20 };

/* Only the main thread uses these. */
static size_t depth_of_fork, postponements;

/* Each frame is kept alive by its running call, so no reference needs to be held. */
static size_t stack_depth(void) {
    size_t depth = 0;
    for (void *frame = PyEval_GetFrame(); frame && !Py_IsNone(frame); depth++)
        Py_DecRef(frame = PyObject_GetAttrString(frame, "f_back"));
    return depth;
}

static int resume_after_fork(void *unused) {
    bool in_hook = stack_depth() > depth_of_fork && postponements++ < MOST_POSTPONEMENTS;
    if (!in_hook || Py_AddPendingCall(resume_after_fork, unused) != 0)
        vmmem_decay_resume();
    return 0;
}

bool python_resumes_decay(void) {
    /* Pending calls run on the main thread alone. A fork from any other is warned of anyway. */
    if (!&Py_Version || Py_Version < PYTHON_3_12 || !os_is_main_thread() || !Py_IsInitialized() ||
        !PyThreadState_GetDict())
        return false;
    depth_of_fork = stack_depth();
    postponements = 0;
    return Py_AddPendingCall(resume_after_fork, NULL) == 0;
}
