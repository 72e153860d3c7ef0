/* Where a scatter's patches lie. The stages that fill them and add them up are Halide's.

   One block holds a header, a record for each slot, one for each group of slots, and the patches.
   Tiles take room in any order, but whether they all fit does not depend on that. */
#include "runtime.h"

#define GROUP 64      /* slots whose common box lets a search skip them all */
#define LEAST_ROOM 3  /* for patches, in whole targets */
#define ALIGNMENT 64

typedef struct { uint8_t *data, *window; int64_t box[]; } record;
typedef struct { int64_t slots, record_size, used, room; uint8_t *patches; } header;

static int64_t aligned(double bytes) { return ((int64_t)bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
static int64_t groups_in(int64_t slots) { return (slots + GROUP - 1) / GROUP; }
static record *record_at(header *h, int64_t i) { return (record *)((char *)(h + 1) + i * h->record_size); }
static int type_of(const phg_buffer *b) { return b->raw.type.code * 256 + b->raw.type.bits; }

int phg_open_patches(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box, int64_t tiles, int64_t copies) {
    int status = phg_describe(call, b, type, rank, box, 0);
    if (status) return status;
    header h = {phg_max(tiles, copies), sizeof(record) + 2 * rank * sizeof *box};
    int64_t whole = aligned(call->values[0]);
    int64_t start = aligned(sizeof h + (h.slots + groups_in(h.slots)) * h.record_size);
    h.room = phg_max(copies, LEAST_ROOM) * whole + h.slots * ALIGNMENT;
    call->values[0] = start + h.room;
    if (!(b->block = phg_take(start + h.room))) return PHG_NO_MEMORY;
    h.patches = (uint8_t *)b->block + start;
    *(header *)b->block = h;
    return PHG_OK;
}

void phg_clear_patches(phg_buffer *b) {
    header *h = b->block;
    h->used = 0;
    memset(record_at(h, 0), 0, (h->slots + groups_in(h->slots)) * h->record_size);
}

halide_buffer_t *phg_patch(halide_buffer_t *view, phg_buffer *b, int64_t slot) {
    record *r = record_at(b->block, slot);
    phg_lay_out(view, type_of(b), b->raw.dimensions, r->box, 0, 0);
    view->host = r->data;
    return view;
}

/* The first tile of a slot takes the room for its patch, and a window of zeros. */
void phg_open_window(void *context, halide_buffer_t *window, int type, int rank, const int64_t *box,
                     phg_buffer *b, int64_t slot, const int64_t *patch_box) {
    header *h = b->block;
    record *r = record_at(h, slot);
    double bytes = phg_lay_out(window, type, rank, box, 0, 0);
    if (!r->window) {
        PHG_VIEW(PHG_MAX_RANK) patch;
        int64_t size = aligned(phg_lay_out(&patch.raw, type_of(b), rank, patch_box, 0, 0));
        int64_t start = __atomic_fetch_add(&h->used, size, __ATOMIC_RELAXED);
        if (start + size > h->room) phg_abandon(context, PHG_SPREAD);
        memcpy(r->box, patch_box, 2 * rank * sizeof *box);
        r->data = h->patches + start;
        r->window = memset(phg_tile_memory(context, bytes), 0, (size_t)bytes);
    }
    window->host = r->window;
}

void phg_close_window(void *context, phg_buffer *b, int64_t slot) {
    halide_free(context, record_at(b->block, slot)->window);
}

void phg_index_patches(phg_buffer *b) {
    header *h = b->block;
    for (int64_t i = 0; i < h->slots; i++) {
        record *r = record_at(h, i), *group = record_at(h, h->slots + i / GROUP);
        for (int k = 0; r->data && k < 2 * b->raw.dimensions; k++)
            group->box[k] = !group->data ? r->box[k] : (k % 2 ? phg_max : phg_min)(group->box[k], r->box[k]);
        if (r->data) group->data = r->data;
    }
}

static bool overlaps(const record *r, int rank, const int64_t *box, int64_t *overlap) {
    for (int k = 0; r->data && k < 2 * rank; k += 2) {
        overlap[k] = phg_max(r->box[k], box[k]);
        overlap[k + 1] = phg_min(r->box[k + 1], box[k + 1]);
        if (overlap[k] > overlap[k + 1]) return false;
    }
    return r->data;
}

/* The first patch from `slot` on that overlaps `box`. It gives the slot after that one, or 0. */
int64_t phg_next_patch(halide_buffer_t *view, phg_buffer *b, int64_t slot, const int64_t *box, int64_t *overlap) {
    header *h = b->block;
    for (int rank = b->raw.dimensions; slot < h->slots; slot++)
        if (slot % GROUP == 0 && !overlaps(record_at(h, h->slots + slot / GROUP), rank, box, overlap))
            slot += GROUP - 1;
        else if (overlaps(record_at(h, slot), rank, box, overlap))
            return phg_patch(view, b, slot), slot + 1;
    return 0;
}
