/* Freed blocks are reused, because faulting in fresh pages can cost as much as the filter. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

#define HEADER 128           /* holds the size, and keeps the data aligned for any vector */
#define SMALL (32 << 10)     /* malloc reuses these well by itself */
#define HUGE_PAGE (2 << 20)
#define SLOTS 256
#define PAGE 4096

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *idle[SLOTS]; /* oldest first */
static size_t count, idle_bytes, live_bytes, peak_bytes, colour;

static size_t size_of(char *base) { return *(size_t *)base; }

static size_t physical_memory(void) {
    static size_t bytes;
    return bytes ? bytes : (bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE));
}

static char *remove_idle(size_t i) {
    char *base = idle[i];
    memmove(idle + i, idle + i + 1, (--count - i) * sizeof *idle);
    idle_bytes -= size_of(base);
    return base;
}

static void trim(size_t limit) {
    while (count && (idle_bytes > limit || count == SLOTS)) {
        char *base = remove_idle(0);
        munmap(base, size_of(base));
    }
}

static char *map(size_t size) {
    char *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(base, size, MADV_HUGEPAGE);
#endif
    *(size_t *)base = size;
    return base;
}

static void *hand_out(char *base, size_t offset) {
    char **data = (char **)(base + HEADER + offset);
    data[-1] = base;
    return data;
}

void *phg_take(size_t size) {
    char *base = NULL;
    if (size > physical_memory()) return NULL;
    size += 2 * HEADER; /* Halide may read a vector past the end of its own allocations. */
    if (size < SMALL) {
        if (posix_memalign((void **)&base, HEADER, size)) return NULL;
        *(size_t *)base = size;
        return hand_out(base, 0);
    }
    size += PAGE;
    size_t unit = size >= 8 * HUGE_PAGE ? HUGE_PAGE : SMALL, best = SLOTS;
    size = (size + unit - 1) / unit * unit;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) {
        size_t have = size_of(idle[i]);
        if (have >= size && have <= size + size / 4 && (best == SLOTS || have <= size_of(idle[best])))
            best = i;
    }
    if (best < SLOTS) {
        base = remove_idle(best);
    } else if (live_bytes + size <= physical_memory()) {
        /* Idle blocks never take the total far past what was once in use at one time. */
        size_t wanted = live_bytes + size, peak = peak_bytes > wanted ? peak_bytes : wanted;
        trim(peak - wanted + phg_min(peak / 2, 192 << 20) + (16 << 20));
        if (!(base = map(size))) {
            trim(0);
            base = map(size);
        }
    }
    if (base && (live_bytes += size_of(base)) > peak_bytes) peak_bytes = live_bytes;
    /* Blocks that all began a page would compete for the same few lines of the cache. */
    size_t offset = colour = (colour + 5 * 64) % PAGE;
    pthread_mutex_unlock(&lock);
    return base ? hand_out(base, offset) : NULL;
}

void phg_give_back(void *block) {
    if (!block) return;
    char *base = ((char **)block)[-1];
    if (size_of(base) < SMALL) return free(base);
    pthread_mutex_lock(&lock);
    live_bytes -= size_of(base);
    idle_bytes += size_of(base);
    idle[count++] = base;
    trim(physical_memory() / 8);
    pthread_mutex_unlock(&lock);
}

/* A fork waits for running calls and stops Halide's threads; both sides start new ones. */
static pthread_rwlock_t running = PTHREAD_RWLOCK_INITIALIZER;

void phg_enter(void) { pthread_rwlock_rdlock(&running); }
void phg_leave(void) { pthread_rwlock_unlock(&running); }

static void before_fork(void) {
    pthread_rwlock_wrlock(&running);
    halide_shutdown_thread_pool();
    pthread_mutex_lock(&lock);
}

static void in_parent(void) {
    pthread_mutex_unlock(&lock);
    pthread_rwlock_unlock(&running);
}

static void in_child(void) {
    pthread_mutex_unlock(&lock);
    running = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}
