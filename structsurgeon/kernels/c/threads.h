#pragma once
#include <stdint.h>

typedef void Job(void *work, int64_t index, int thread);

/* Runs jobs [0, count), each on whichever thread is free, and returns when all are done. `thread` is below `threads`. */
__attribute__((visibility("hidden"))) void share(int threads, int64_t count, Job *job, void *work);
