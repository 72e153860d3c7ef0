/* The loop over a step's tiles, and the memory that kernels ask for, on the CPU.

   A short step runs on the caller's thread and on Halide's pool. A long one gets threads of its own,
   while the caller's thread polls for an interrupt. A tile can be of any length, so those threads
   are stopped by a signal, wherever they are: a kernel holds no lock, and no memory but `held`. */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

#define PARALLEL_WORK 250e3 /* below this, waking a thread costs more than it saves */
#define LONG_WORK 200e6     /* for each thread: about 50 ms, beside which starting it is nothing */
#define POLL_MS 50
#define OVERDUE_MS 200      /* after which a step that was expected to be short is a long one */
#define STOP_SIGNAL SIGURG  /* handled only while a step is being stopped */
#define FIRST_SLOTS 48

typedef struct {
    phg_call *call;
    phg_tile tile;
    void *frame;
    int64_t tiles, tasks, next;
    int is_private, threads, status;
    phg_timing *timing;
    int64_t deadline; /* if not 0, no task is claimed after it */
} job;

typedef struct { void *block; size_t size; int busy; } slot;

/* A worker keeps its tiles' storage, which then stays in its core's cache. */
typedef struct {
    job *job;
    volatile sig_atomic_t in_kernel;
    jmp_buf way_out;
    pthread_t thread;
    int64_t clock; /* in a profile, when its last stage ended */
    int count, capacity;
    slot *held, first_slots[FIRST_SLOTS];
} worker;


static int64_t now_ms(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &t);
    return (int64_t)t.tv_sec * 1000 + t.tv_nsec / 1000000;
}

/* What has passed since `*since`, which then becomes now. */
static int64_t lap_ns(int64_t *since) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    int64_t before = *since;
    return (*since = (int64_t)t.tv_sec * 1000000000 + t.tv_nsec) - before;
}

static void set_in_kernel(worker *w, int value) {
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    w->in_kernel = value;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

static void give_up(job *j, int status) {
    __atomic_store_n(&j->status, status, __ATOMIC_RELAXED);
    __atomic_store_n(&j->next, j->tasks, __ATOMIC_RELAXED);
}

void phg_abandon(void *context, int status) {
    worker *w = context;
    set_in_kernel(w, 0);
    if (status == PHG_NO_MEMORY) halide_error(w, "cannot allocate a tile's working memory");
    give_up(w->job, status);
    longjmp(w->way_out, 1);
}

/* Kernels have no assertions, so they would use a null pointer. */
static void *or_abandon(worker *w, void *block) {
    if (!block) phg_abandon(w, PHG_NO_MEMORY);
    return block;
}

static slot *new_slot(worker *w) {
    if (w->count == w->capacity) {
        slot *more = memcpy(or_abandon(w, malloc(2 * w->count * sizeof *more)), w->held, w->count * sizeof *more);
        if (w->held != w->first_slots) free(w->held);
        w->held = more, w->capacity *= 2;
    }
    w->held[w->count] = (slot){0};
    return &w->held[w->count++];
}

void *halide_malloc(void *user_context, size_t size) {
    worker *w = user_context;
    slot *best = NULL;
    set_in_kernel(w, 0);
    for (int i = w->count - 1; i >= 0; i--) {
        slot *s = &w->held[i];
        if (!s->busy && (!best || best->size < size || (s->size >= size && s->size < best->size))) best = s;
    }
    if (!best) best = new_slot(w);
    if (!best->block || best->size < size || phg_is_sanitized()) {
        phg_give_back(best->block);
        best->block = phg_take(best->size = phg_is_sanitized() ? size : size + size / 8);
    }
    best->busy = 1;
    or_abandon(w, best->block);
    set_in_kernel(w, 1);
    return best->block;
}

void *phg_tile_memory(void *context, double bytes) {
    if (bytes > 1e15) phg_abandon(context, PHG_NO_MEMORY);
    if (bytes > INT32_MAX && !((worker *)context)->job->call->large) phg_abandon(context, PHG_NEEDS_LARGE);
    return halide_malloc(context, (size_t)bytes);
}

void phg_end_stage(void *context, int stage) {
    worker *w = context;
    phg_timing *t = w->job->timing;
    if (t) __atomic_fetch_add(&t->stages[phg_min(stage, PHG_TIMED_STAGES - 1)], lap_ns(&w->clock), __ATOMIC_RELAXED);
}

void halide_free(void *user_context, void *block) {
    worker *w = user_context;
    for (int i = 0; i < w->count; i++)
        if (w->held[i].block == block) w->held[i].busy = 0;
}

void halide_error(void *user_context, const char *message) {
    worker *w = user_context;
    if (w) snprintf(w->job->call->error, sizeof w->job->call->error, "%s", message);
}

/* Neighbouring tiles share halos, and the prefetcher runs on from one into the next. So a thread
   takes a run of tasks, and the runs shorten towards the end, where the threads must finish level. */
static int64_t claim(job *j, int64_t *first) {
    int64_t left = j->tasks - __atomic_load_n(&j->next, __ATOMIC_RELAXED);
    if (left <= 0 || (j->deadline && now_ms() > j->deadline)) return *first = 0;
    int64_t count = phg_max(left / (4 * j->threads), 1);
    *first = __atomic_fetch_add(&j->next, count, __ATOMIC_RELAXED);
    return phg_min(*first + count, j->tasks);
}

static void note_task(job *j, int64_t task, int64_t time) {
    int64_t slot = j->tasks > PHG_TIMED_TASKS ? task * PHG_TIMED_TASKS / j->tasks : task;
    __atomic_fetch_add(&j->timing->tasks[slot], time, __ATOMIC_RELAXED);
    if (task == j->tasks - 1) j->timing->bytes = phg_bytes_in_use();
}

static int run_tasks(worker *w, job *j) {
    for (int64_t task, last; (last = claim(j, &task)) > task;)
        for (; task < last; task++) {
            if (j->timing) lap_ns(&w->clock);
            int64_t started = w->clock;
            int64_t tile = j->is_private ? task * j->tiles / j->tasks : task;
            int64_t end = j->is_private ? (task + 1) * j->tiles / j->tasks : task + 1;
            for (; tile < end; tile++)
                if (j->tile(w, j->frame, tile, task, tile + 1 == end)) return PHG_FAILED;
            if (j->timing) note_task(j, task, lap_ns(&started));
        }
    return PHG_OK;
}

static void work(worker *w) {
    w->held = w->first_slots, w->count = 0, w->capacity = FIRST_SLOTS, w->clock = 0;
    if (!setjmp(w->way_out)) {
        set_in_kernel(w, 1);
        if (run_tasks(w, w->job)) give_up(w->job, PHG_FAILED);
        set_in_kernel(w, 0);
    }
    while (w->count) phg_give_back(w->held[--w->count].block);
    if (w->held != w->first_slots) free(w->held);
}

/* Short steps. A fork waits for them and ends Halide's threads; both sides then start new ones. */

static pthread_rwlock_t using_halides_pool = PTHREAD_RWLOCK_INITIALIZER;

static int work_here(void *user_context, int index, uint8_t *closure) {
    worker w;
    w.job = (job *)closure;
    work(&w);
    return 0;
}

static void run_short(job *j) {
    if (j->threads == 1) {
        work_here(NULL, 0, (uint8_t *)j);
        return;
    }
    pthread_rwlock_rdlock(&using_halides_pool);
    if (halide_get_num_threads() < j->call->threads) halide_set_num_threads(j->call->threads);
    halide_do_par_for(NULL, work_here, 0, j->threads, (uint8_t *)j);
    pthread_rwlock_unlock(&using_halides_pool);
}

/* Long steps. They hold no lock, so a fork does not wait for them. */

static pthread_mutex_t stopping = PTHREAD_MUTEX_INITIALIZER;

static void *work_apart(void *w) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, STOP_SIGNAL);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
    work(w);
    return NULL;
}

static void leave_kernel(int number, siginfo_t *info, void *context) {
    if (info->si_code != SI_QUEUE || info->si_pid != getpid()) return;
    worker *w = info->si_value.sival_ptr;
    if (!w->in_kernel) return;
    w->in_kernel = 0;
    longjmp(w->way_out, 1);
}

static int joined_within(worker *w, int ms) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    t.tv_nsec += ms * 1000000L;
    t.tv_sec += t.tv_nsec / 1000000000, t.tv_nsec %= 1000000000;
    return !pthread_timedjoin_np(w->thread, NULL, &t);
}

static void ask_to_stop(worker *w) {
    pthread_sigqueue(w->thread, STOP_SIGNAL, (union sigval){.sival_ptr = w});
}

/* A worker that is taking memory ignores the signal, so it is sent until the worker has ended. */
static void stop(worker *workers, int count) {
    struct sigaction ours = {.sa_sigaction = leave_kernel, .sa_flags = SA_SIGINFO | SA_RESTART}, theirs;
    pthread_mutex_lock(&stopping);
    sigaction(STOP_SIGNAL, &ours, &theirs);
    for (int i = 0; i < count; i++) ask_to_stop(&workers[i]);
    for (int i = 0; i < count; i++)
        while (!joined_within(&workers[i], 1)) ask_to_stop(&workers[i]);
    sigaction(STOP_SIGNAL, &theirs, NULL);
    pthread_mutex_unlock(&stopping);
}

static int is_interrupted(phg_call *call) {
    if (!call->poll) return 0;
    int64_t now = now_ms();
    if (call->polled && now < call->polled + POLL_MS / 2) return 0;
    int is_first = !call->polled; /* A call that is over at once never polls. */
    call->polled = now;
    return !is_first && call->poll(call);
}

static int wait_for(job *j, worker *workers, int count) {
    pid_t process = getpid();
    while (count) {
        if (joined_within(&workers[count - 1], POLL_MS)) {
            count--;
            continue;
        }
        int interrupted = is_interrupted(j->call);
        if (getpid() != process) { /* The workers are in the parent. */
            snprintf(j->call->error, sizeof j->call->error, "a signal handler forked during this call");
            return interrupted ? PHG_INTERRUPTED : PHG_FAILED;
        }
        if (interrupted) {
            give_up(j, PHG_INTERRUPTED);
            stop(workers, count);
            return PHG_INTERRUPTED;
        }
    }
    return j->status;
}

static int run_long(job *j) {
    worker *workers = calloc(j->threads, sizeof *workers);
    int count = 0;
    j->deadline = 0;
    for (; workers && count < j->threads; count++) {
        workers[count].job = j;
        if (pthread_create(&workers[count].thread, NULL, work_apart, &workers[count])) break;
    }
    if (!count) work_here(NULL, 0, (uint8_t *)j); /* The system has no thread to give. */
    int status = wait_for(j, workers, count);
    free(workers);
    return status;
}

static int run(job *j, double cost) {
    int64_t useful = phg_min(j->tasks, 1 + phg_whole(cost / PARALLEL_WORK, 1e6));
    j->threads = (int)phg_max(phg_min(j->call->threads, useful), 1);
    if (cost > LONG_WORK && cost > LONG_WORK * phg_min(j->threads, phg_cpu_count())) return run_long(j);
    j->deadline = j->tasks > 1 ? now_ms() + OVERDUE_MS : 0;
    run_short(j);
    return j->next < j->tasks ? run_long(j) : j->status;
}

/* With `tasks`, each task gets a fixed run of tiles. Otherwise each tile is a task. */
int phg_run(phg_call *call, int kernel, phg_tile tile, void *frame, int64_t tiles, int64_t tasks, double cost) {
    if (is_interrupted(call)) return PHG_INTERRUPTED;
    job j = {call, tile, frame, tiles, tasks ? tasks : tiles, 0, tasks > 0};
    if (!call->timings) return run(&j, cost);
    int64_t started = 0;
    j.timing = &call->timings[kernel];
    lap_ns(&started);
    int status = run(&j, cost);
    j.timing->wall += lap_ns(&started);
    j.timing->runs += status != PHG_SPREAD;
    return status;
}

static void before_fork(void) {
    pthread_rwlock_wrlock(&using_halides_pool);
    halide_shutdown_thread_pool();
    pthread_mutex_lock(&stopping);
}

static void in_parent(void) {
    pthread_mutex_unlock(&stopping);
    pthread_rwlock_unlock(&using_halides_pool);
}

static void in_child(void) {
    pthread_mutex_unlock(&stopping);
    using_halides_pool = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
}

/* Added after the memory pool's hook, so that it runs first: the steps that it waits for take memory. */
__attribute__((constructor(PHG_POOL_PRIORITY + 1))) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}
