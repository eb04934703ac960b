#include "shm/segment.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/error.h"
#include "base/pool.h"
#include "base/text.h"
#include "shm/headroom.h"
#include "shm/mapping.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Free memory is checked again after each step, since other processes allocate too. */
#define FILL_STEP (64 * MIB)
/* Threads share the filling in pieces of this size. */
#define SHARED_STEP (8 * MIB)

typedef enum { PAGE_ABSENT, PAGE_FILLING, PAGE_PRESENT } page_state;

struct filling {
    placement where;
    _Atomic uint64_t filled_bytes, huge_bytes;
    _Atomic bool has_failed;
    _Atomic uint8_t pages[]; /* a page_state for each huge page */
};

static rlshm_result map_whole(segment *segment) {
    segment->base = map_aligned(segment->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment->fd);
    return segment->base ? RLSHM_OK : fail_errno("cannot map %s", SIZE_TEXT(segment->bytes));
}

static rlshm_result open_memfd(const char *label, unsigned flags, segment *segment) {
    segment->fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING | flags);
    if (segment->fd < 0 || fchmod(segment->fd, 0600) < 0 ||
        ftruncate(segment->fd, (off_t)segment->bytes) < 0 ||
        fcntl(segment->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        return fail_errno("cannot create a segment of %s", SIZE_TEXT(segment->bytes));
    return map_whole(segment);
}

/* Some kernels, such as gVisor's, do not know MADV_POPULATE_WRITE. */
static bool populate(const segment *segment, uint64_t offset, uint64_t bytes) {
    return madvise(segment->base + offset, bytes, MADV_POPULATE_WRITE) == 0 ||
           (errno == EINVAL && fallocate(segment->fd, 0, (off_t)offset, (off_t)bytes) == 0);
}

static rlshm_result fill_hugetlb(const placement *where, segment *segment) {
    segment->backing = BACKING_HUGETLB;
    segment->bytes = round_up(segment->bytes, HUGE_PAGE);
    segment->huge_bytes = segment->bytes;
    rlshm_result result = open_memfd("rlshm", MFD_HUGETLB | MFD_HUGE_2MB, segment);
    if (result == RLSHM_OK)
        TRY(placement_apply(where, segment->base, segment->bytes));
    /* A reservation ignores NUMA, so only populating shows whether the chosen nodes have the pages. */
    if (result != RLSHM_OK || !populate(segment, 0, segment->bytes))
        return fail(RLSHM_E_NO_SPACE,
                    "needs %s of hugetlb pages and the pool has less: raise vm.nr_hugepages by %" PRIu64
                    ", or pass backing=\"auto\"",
                    SIZE_TEXT(segment->bytes), segment->bytes / HUGE_PAGE);
    return RLSHM_OK;
}

/* Creates one small page and collapses its range into a huge page, which is several times faster than
 * populating the whole range first. The huge page lands on the small page's node. */
static bool fill_huge_page(const placement *where, segment *segment, uint64_t offset) {
    size_t page = (size_t)getpagesize();
    return populate(segment, offset + page * placement_seed_page(where, offset), page) &&
           madvise(segment->base + offset, HUGE_PAGE, MADV_COLLAPSE) == 0;
}

static rlshm_result check_room(const placement *where, uint64_t needed, uint64_t filled) {
    uint64_t room = where->node >= 0 ? MIN(headroom_free(), headroom_free_on(where->node)) : headroom_free();
    if (needed - filled <= room)
        return RLSHM_OK;
    return fail(RLSHM_E_NO_SPACE, "needs %s and %s is free %s", SIZE_TEXT(needed), SIZE_TEXT(room + filled),
                where->node >= 0 ? "on its NUMA node" : "on this machine or in the supervisor's cgroup");
}

static rlshm_result begin_memory(const placement *where, segment *segment) {
    segment->backing = BACKING_MEMORY;
    if (segment->bytes >= HUGE_PAGE)
        TRY(check_room(where, segment->bytes, 0));
    segment->filling = calloc(1, sizeof *segment->filling + segment->bytes / HUGE_PAGE + 1);
    if (!segment->filling)
        return fail_memory();
    segment->filling->where = *where;
    TRY(open_memfd("rlshm", 0, segment));
    return placement_apply(where, segment->base, segment->bytes);
}

static rlshm_result fill_page(segment *segment, uint64_t offset) {
    struct filling *filling = segment->filling;
    uint64_t length = MIN(HUGE_PAGE, segment->bytes - offset);
    uint64_t filled = atomic_fetch_add(&filling->filled_bytes, length);
    if (filled > 0 && filled < segment->bytes && (filled % FILL_STEP < length || filling->has_failed))
        TRY(check_room(&filling->where, segment->bytes, filled));
    if (length == HUGE_PAGE && fill_huge_page(&filling->where, segment, offset))
        filling->huge_bytes += HUGE_PAGE;
    else if (!populate(segment, offset, length))
        return fail_errno("cannot reserve %s", SIZE_TEXT(segment->bytes));
    return RLSHM_OK;
}

rlshm_result segment_fill(segment *segment, uint64_t offset, uint64_t bytes) {
    for (uint64_t page = offset / HUGE_PAGE; segment->filling && page * HUGE_PAGE < offset + bytes;) {
        _Atomic uint8_t *state = &segment->filling->pages[page];
        uint8_t found = PAGE_ABSENT;
        if (atomic_compare_exchange_strong(state, &found, PAGE_FILLING)) {
            rlshm_result result = fill_page(segment, page * HUGE_PAGE);
            atomic_store(state, result == RLSHM_OK ? PAGE_PRESENT : PAGE_ABSENT);
            TRY(result);
        }
        if (found == PAGE_FILLING)
            usleep(50);
        else
            page++;
    }
    return RLSHM_OK;
}

/* A failure shows again when the caller fills the whole. */
static void fill_step(void *context, size_t step) {
    segment *self = context;
    uint64_t offset = step * SHARED_STEP;
    if (!self->filling->has_failed &&
        segment_fill(self, offset, MIN(SHARED_STEP, self->bytes - offset)) != RLSHM_OK)
        self->filling->has_failed = true;
}

rlshm_result segment_finish(segment *segment) {
    if (segment->filling)
        pool_run(fill_step, segment, round_up(segment->bytes, SHARED_STEP) / SHARED_STEP, segment->bytes);
    TRY(segment_fill(segment, 0, segment->bytes));
    if (segment->filling)
        segment->huge_bytes = segment->filling->huge_bytes;
    free(TAKE(segment->filling));
    return RLSHM_OK;
}

static rlshm_result fill_file(const char *directory, segment *segment) {
    struct statfs disk;
    segment->backing = BACKING_FILE;
    segment->fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC | O_EXCL, 0600);
    if (segment->fd < 0 || fstatfs(segment->fd, &disk) < 0)
        return fail_errno("cannot create a file in %s", directory);
    if (disk.f_type == TMPFS_MAGIC)
        return fail(RLSHM_E_SCHEMA,
                    "cannot be a file in %s, which is memory: give the supervisor a state "
                    "directory on a disk",
                    directory);
    uint64_t room = disk.f_bavail * (uint64_t)disk.f_bsize;
    if (segment->bytes > room)
        return fail(RLSHM_E_NO_SPACE, "needs %s and %s is free in %s", SIZE_TEXT(segment->bytes),
                    SIZE_TEXT(room), directory);
    if (fallocate(segment->fd, 0, 0, (off_t)segment->bytes) < 0)
        return fail_errno("cannot reserve %s in %s", SIZE_TEXT(segment->bytes), directory);
    return map_whole(segment);
}

static rlshm_result close_on_failure(rlshm_result result, segment *segment) {
    if (result != RLSHM_OK)
        segment_close(segment);
    return result;
}

rlshm_result segment_begin(const segment_spec *spec, segment *out) {
    const segment blank = {.fd = -1, .bytes = segment_size_of(spec)};
    placement where;
    *out = blank;
    if (spec->backing == BACKING_FILE)
        return close_on_failure(fill_file(spec->directory, out), out);
    TRY(placement_resolve(spec->numa, &where));
    if (spec->backing == BACKING_HUGETLB || (spec->backing == BACKING_AUTO && spec->bytes >= HUGE_PAGE)) {
        rlshm_result result = close_on_failure(fill_hugetlb(&where, out), out);
        if (result == RLSHM_OK || spec->backing == BACKING_HUGETLB)
            return result;
        *out = blank;
    }
    return close_on_failure(begin_memory(&where, out), out);
}

rlshm_result segment_create(const segment_spec *spec, segment *out) {
    TRY(segment_begin(spec, out));
    return close_on_failure(segment_finish(out), out);
}

rlshm_result segment_create_sparse(const char *label, uint64_t bytes, segment *out) {
    *out = (segment){.bytes = bytes, .backing = BACKING_MEMORY};
    return close_on_failure(open_memfd(label, 0, out), out);
}

rlshm_result segment_inherit(int fd, uint64_t bytes, segment *out) {
    struct stat status;
    *out = (segment){.fd = fd, .bytes = bytes};
    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size != bytes)
        return close_on_failure(fail(RLSHM_E_CORRUPT, "a stored segment is missing or has changed its size"),
                                out);
    return close_on_failure(map_whole(out), out);
}

void segment_discard(segment *segment) {
    fallocate(segment->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)segment->bytes);
}

void segment_close(segment *segment) {
    if (segment->base)
        munmap(segment->base, segment->bytes);
    close_at(&segment->fd);
    segment->base = NULL;
    free(TAKE(segment->filling));
}
