/* The tables in which a module's C functions are described to library.c. */
#include "pyhalgrad.h"
#include "runtime.h"

/* An OPTIONAL argument is a result that the caller may give as NULL. */
enum { PHG_READ, PHG_WRITTEN, PHG_OPTIONAL };

/* With rank 0, one that is read is a double, unless it is a 64-bit integer. Others have their own type. */
typedef struct {
    const char *name;
    int role, type, rank;
} phg_argument;

/* What a driver takes at one position of its call: an argument, or else `constant`. */
typedef struct {
    int argument;
    const void *constant;
    /* From innermost in memory: the dimension, and its extent n > 0, or -n for the size number n. */
    struct { int dimension, extent; } axes[PHG_MAX_RANK];
} phg_place;

/* One program of a function, for some layouts, extents and instructions. */
typedef struct {
    int (*is_supported)(void);
    int (*driver)(phg_call *);
    int place_count, size_count;
    const phg_place *places;
    const int64_t *sizes;               /* those that no argument gives; else 0 */
    const char *const *const *messages; /* for each requirement, the text around its values */
} phg_variant;

/* The last variant takes every set of extents that the function does. */
typedef struct {
    const char *name;
    int argument_count, variant_count;
    const phg_argument *arguments;
    const phg_variant *variants;
} phg_function;

int phg_invoke(const phg_function *, void *const *given);
const char *phg_last_error(void);
void phg_use_threads(int count);
