/* Threads: OpenMP's where the compiler has it, since torch's are the same ones, and else a pool of our own. */
#include "threads.h"

#include <stdatomic.h>

/* The jobs [next, end) that are left of one thread's share. */
typedef struct {
    _Alignas(64) atomic_llong next;
    int64_t end;
} Queue;

typedef struct {
    Job *job;
    void *work;
    int threads;
    Queue *queues;
} Task;

/* A thread takes its own jobs in turn, which lets it read ahead, and then helps with those of the slower ones. */
static void take_jobs(Task *task, int thread) {
    for (int k = 0; k < task->threads; k++) {
        Queue *queue = task->queues + (thread + k) % task->threads;
        for (int64_t index; queue->next < queue->end && (index = atomic_fetch_add(&queue->next, 1)) < queue->end;)
            task->job(task->work, index, thread);
    }
}

#ifdef _OPENMP
#include <omp.h>

static void run_together(Task *task) {
#pragma omp parallel num_threads(task->threads)
    take_jobs(task, omp_get_thread_num());
}

#else
#include <pthread.h>
#include <sched.h>
#include <stddef.h>

/* A worker looks for the next task this often before it sleeps: long enough to span the Python between two layers. */
enum { LOOKS = 1000 };

static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static _Atomic(Task *) current;
static atomic_uint posted, inside;
static int workers, watching_forks;

static void *serve(void *number) {
    for (unsigned seen = 0;;) {
        for (int look = 0; look < LOOKS && posted == seen; look++) sched_yield();
        if (posted == seen) {
            pthread_mutex_lock(&bed);
            while (posted == seen) pthread_cond_wait(&wake, &bed);
            pthread_mutex_unlock(&bed);
        }
        seen = posted;
        inside++; /* before it reads `current`, so that the task outlives its use here */
        Task *task = current;
        if (task && (intptr_t)number < task->threads) take_jobs(task, (intptr_t)number);
        inside--;
    }
    return 0;
}

/* A forked child has none of the workers. */
static void start_afresh(void) {
    pthread_mutex_init(&owner, 0);
    pthread_mutex_init(&bed, 0);
    pthread_cond_init(&wake, 0);
    current = NULL, inside = 0, workers = 0;
}

/* The caller works too, and never waits for a worker to wake. A second caller works alone. */
static void run_together(Task *task) {
    if (pthread_mutex_trylock(&owner)) {
        take_jobs(task, 0);
        return;
    }
    if (!watching_forks) watching_forks = !pthread_atfork(0, 0, start_afresh);
    for (pthread_t worker; workers + 1 < task->threads; workers++) {
        if (pthread_create(&worker, 0, serve, (void *)(intptr_t)(workers + 1))) break;
        pthread_detach(worker);
    }
    current = task;
    pthread_mutex_lock(&bed);
    posted++;
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&bed);
    take_jobs(task, 0);
    current = NULL;
    while (inside) sched_yield();
    pthread_mutex_unlock(&owner);
}
#endif

void share(int threads, int64_t count, Job *job, void *work) {
    if (threads < 2 || count < 2) {
        for (int64_t index = 0; index < count; index++) job(work, index, 0);
        return;
    }
    Queue queues[threads];
    for (int k = 0; k < threads; k++) {
        atomic_init(&queues[k].next, count * k / threads);
        queues[k].end = count * (k + 1) / threads;
    }
    run_together(&(Task){job, work, threads, queues});
}
