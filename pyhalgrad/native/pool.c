/* Freed blocks are reused, because faulting in fresh pages can cost as much as the filter. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

#define HEADER 128           /* holds a `header`, and keeps the data aligned for any vector */
#define SMALL (32 << 10)     /* malloc reuses these well by itself */
#define HUGE_PAGE (2 << 20)
#define SLOTS 256
#define PAGE 4096

/* Blocks that are not small are mapped, and are all on one list, live or idle. */
typedef struct header { size_t size; struct header *next, *previous; } header;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static header mapped = {0, &mapped, &mapped};
static char *idle[SLOTS]; /* oldest first */
static size_t count, idle_bytes, live_bytes, peak_bytes, colour;

static size_t size_of(char *base) { return ((header *)base)->size; }

static char *remove_idle(size_t i) {
    char *base = idle[i];
    memmove(idle + i, idle + i + 1, (--count - i) * sizeof *idle);
    idle_bytes -= size_of(base);
    return base;
}

static void trim(size_t limit) {
    while (count && (idle_bytes > limit || count == SLOTS)) {
        header *h = (header *)remove_idle(0);
        h->previous->next = h->next;
        h->next->previous = h->previous;
        munmap(h, h->size);
    }
}

/* The system charges for a page only when it is first written, so these bytes are still owed. */
static int64_t untouched_bytes(void) {
    static unsigned char is_resident[4096];
    size_t page = sysconf(_SC_PAGESIZE), chunk = page * sizeof is_resident;
    int64_t total = 0;
    for (header *h = mapped.next; h != &mapped; h = h->next)
        for (size_t start = 0; start < h->size; start += chunk) {
            size_t length = phg_min(chunk, h->size - start);
            if (mincore((char *)h + start, length, is_resident)) continue;
            for (size_t i = 0; i < length / page; i++) total += is_resident[i] & 1 ? 0 : page;
        }
    return total;
}

/* In a container, mapping more than its limit succeeds, and using it gets the process killed. */
static int is_affordable(int64_t size) {
    static int64_t allowance; /* what may be mapped before the system is asked again */
    if ((allowance -= size) >= 0) return 1;
    int64_t reserve = phg_min(phg_memory_limit() / 32, 32 << 20); /* for page tables, and for Python */
    int64_t room = phg_memory_room() - reserve - size;
    if (room < (int64_t)(live_bytes + idle_bytes) + reserve) room -= untouched_bytes();
    allowance = phg_min(room, reserve / 2);
    return room >= 0;
}

static char *map(size_t size) {
    if (!is_affordable(size)) return NULL;
    header *h = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (h == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(h, size, MADV_HUGEPAGE);
#endif
    *h = (header){size, mapped.next, &mapped};
    mapped.next->previous = h;
    mapped.next = h;
    return (char *)h;
}

static void *hand_out(char *base, size_t offset) {
    char **data = (char **)(base + HEADER + offset);
    data[-1] = base;
    return data;
}

void *phg_take(size_t size) {
    char *base = NULL;
    size_t limit = phg_memory_limit();
    if (size > limit) return NULL;
    if (phg_is_sanitized()) return posix_memalign((void **)&base, HEADER, size) ? NULL : base;
    size += 2 * HEADER; /* Halide may read a vector past the end of its own allocations. */
    if (size < SMALL) {
        if (posix_memalign((void **)&base, HEADER, size)) return NULL;
        ((header *)base)->size = size;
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
    } else if (live_bytes + size <= limit) {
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
    if (!block || phg_is_sanitized()) return free(block);
    char *base = ((char **)block)[-1];
    if (size_of(base) < SMALL) return free(base);
    pthread_mutex_lock(&lock);
    live_bytes -= size_of(base);
    idle_bytes += size_of(base);
    idle[count++] = base;
    trim(phg_memory_limit() / 8);
    pthread_mutex_unlock(&lock);
}

int64_t phg_bytes_in_use(void) { return __atomic_load_n(&live_bytes, __ATOMIC_RELAXED); }

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor(PHG_POOL_PRIORITY))) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}
