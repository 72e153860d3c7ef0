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
    char *first, *last; /* its whole pages; the bytes around them are saved at once */
    char *copy;
    int is_saved;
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

static void save(const watch *w, const char *from, const char *to) {
    memcpy(w->copy + (from - w->start), from, to - from);
}

static int differs(const watch *w, const char *from, const char *to) {
    return memcmp(w->copy + (from - w->start), from, to - from) != 0;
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
    for (watch *w = all; w; w = w->next) save(w, w->first, w->last), w->is_saved = 1;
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

/* Watch writable memory of several pages; `copy` is as large. NULL if the system refuses. */
watch *phg_watch(char *start, size_t size, char *copy) {
    uintptr_t page = sysconf(_SC_PAGESIZE);
    watch *w = malloc(sizeof *w);
    if (!w) return NULL;
    *w = (watch){.start = start, .end = start + size, .copy = copy};
    w->first = w->start + -(uintptr_t)w->start % page;
    w->last = w->end - (uintptr_t)w->end % page;
    save(w, w->start, w->first);
    save(w, w->last, w->end);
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

/* End a watch. Nonzero if the memory may have changed; then `copy` holds what it was. */
int phg_unwatch(watch *w) {
    lock();
    if (!w->is_saved) {
        w->is_saved = differs(w, w->start, w->first) || differs(w, w->last, w->end);
        if (w->is_saved) save(w, w->first, w->last);
        watch **link = &watches;
        while (*link != w) link = &(*link)->next;
        *link = w->next;
        make_writable(w->first, w->last);
    }
    unlock();
    int is_saved = w->is_saved;
    free(w);
    return is_saved;
}
