#pragma once

#include <stdbool.h>

/* In the parent, after a fork. Returns true if Python made the fork, and will end one pause of the
 * decay thread once it has counted the threads. */
bool python_resumes_decay(void);
