/* Copy on write, for the large arrays that a function has used while it is being traced.

   A watched array's pages are read-only. The first write to any of them, by whatever name, thread or
   library, raises SIGSEGV. The handler then saves every watched array and makes it writable, and the
   write is tried again. Any other fault goes to the handler that was there before. */
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct watch {
    struct watch *next;
    char *start, *end;  /* the array */
    char *first, *last; /* its whole pages */
    char *pages;        /* a copy of those, once they may change; MAP_FAILED without the memory */
    char edges[];       /* the bytes before `first`, and then those from `last` on */
} watch;

static watch *watches; /* those that are not saved yet */
static char is_locked; /* a spin lock, since a signal handler may take no mutex */
static struct sigaction previous;

/* A fault can be delivered after another thread has made its page writable. So a thread tries
   again if any page has become writable since its last fault. */
static unsigned long releases;
static __thread unsigned long releases_seen __attribute__((tls_model("initial-exec")));

static void lock(void) {
    while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) {}
}

static void unlock(void) { __atomic_clear(&is_locked, __ATOMIC_RELEASE); }

static void save_pages(watch *w) {
    size_t size = w->last - w->first;
    w->pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (w->pages != MAP_FAILED) memcpy(w->pages, w->first, size);
}

/* All the pages from `at` to `last` that no watch covers. */
static void make_writable(char *at, char *last) {
    while (at < last) {
        char *until = last;
        const watch *w = watches;
        for (; w && !(w->first <= at && at < w->last); w = w->next)
            if (at < w->first && w->first < until) until = w->first;
        if (!w) mprotect(at, until - at, PROT_READ | PROT_WRITE);
        at = w ? w->last : until;
    }
    releases++;
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    int saved_errno = errno, was_sent = info->si_code <= 0;
    lock();
    watch *all = watches;
    watches = NULL;
    for (watch *w = all; w; w = w->next) save_pages(w);
    for (watch *w = all; w; w = w->next) make_writable(w->first, w->last);
    if (was_sent || releases_seen == releases) {
        sigaction(SIGSEGV, &previous, NULL);
        previous = (struct sigaction){.sa_handler = SIG_DFL}; /* It may hand the fault back. */
    }
    releases_seen = releases;
    unlock();
    if (was_sent) raise(signal);
    errno = saved_errno;
}

static void install_handler(void) {
    struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK}, found;
    sigfillset(&ours.sa_mask);
    sigaction(SIGSEGV, &ours, &found);
    if (found.sa_sigaction != on_fault) previous = found;
}

/* Watch writable memory of several pages. NULL if the system refuses. */
watch *phg_watch(char *start, size_t size) {
    uintptr_t page = sysconf(_SC_PAGESIZE);
    size_t head = -(uintptr_t)start % page, tail = (uintptr_t)(start + size) % page;
    watch *w = malloc(sizeof *w + head + tail);
    if (!w) return NULL;
    *w = (watch){NULL, start, start + size, start + head, start + size - tail, NULL};
    memcpy(w->edges, w->start, head);
    memcpy(w->edges + head, w->last, tail);
    lock();
    install_handler();
    if (mprotect(w->first, w->last - w->first, PROT_READ) == 0) {
        w->next = watches;
        watches = w;
    } else {
        make_writable(w->first, w->last);
        free(w);
        w = NULL;
    }
    unlock();
    return w;
}

/* End a watch. Nonzero if the memory may have changed; then `phg_recall` must follow. */
int phg_unwatch(watch *w) {
    size_t head = w->first - w->start, tail = w->end - w->last;
    lock();
    if (!w->pages) {
        if (memcmp(w->edges, w->start, head) || memcmp(w->edges + head, w->last, tail))
            save_pages(w);
        watch **link = &watches;
        while (*link != w) link = &(*link)->next;
        *link = w->next;
        make_writable(w->first, w->last);
    }
    unlock();
    if (w->pages) return 1;
    free(w);
    return 0;
}

/* Copy what the memory held to `to`, unless that is NULL. Zero if it could not be saved. */
int phg_recall(watch *w, char *to) {
    size_t head = w->first - w->start, middle = w->last - w->first;
    int is_saved = w->pages != MAP_FAILED;
    if (is_saved && to) {
        memcpy(to, w->edges, head);
        memcpy(to + head, w->pages, middle);
        memcpy(to + head + middle, w->edges + head, w->end - w->last);
    }
    if (is_saved) munmap(w->pages, middle);
    free(w);
    return is_saved;
}
