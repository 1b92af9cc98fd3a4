#pragma once
#include <stdint.h>

typedef void Job(void *work, int64_t index, int thread);

/* Runs jobs [0, count), each on any thread that is free, and waits for them all. `thread` is below `threads`. */
__attribute__((visibility("hidden"))) void share(int threads, int64_t count, Job *job, void *work);
