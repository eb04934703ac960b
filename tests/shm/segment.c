#include "shm/segment.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#include "shm/mapping.h"
#include "shm/presence.h"
#include "tests/support/support.h"

TestSuite(segment, .timeout = 60);

Test(segment, every_page_exists_and_the_size_is_sealed) {
    segment made;
    OK(segment_create(&(segment_spec){.bytes = 5 * MIB, .backing = BACKING_MEMORY}, &made));
    cr_assert_eq(made.bytes, 6 * MIB);
    unsigned char resident[6 * MIB / (4 * KIB)];
    cr_assert_eq(mincore(made.base, made.bytes, resident), 0);
    for (size_t page = 0; page < made.bytes / (size_t)getpagesize(); page++)
        cr_assert(resident[page] & 1);
    cr_assert(ftruncate(made.fd, 0) < 0 && ftruncate(made.fd, 8 * MIB) < 0);
    segment_close(&made);
}

Test(segment, more_than_the_machine_has_is_refused) {
    segment made;
    FAILS(segment_create(&(segment_spec){.bytes = 1ULL << 45}, &made), RLSHM_E_NO_SPACE, "needs 32.0 TiB");
    cr_assert_eq(made.fd, -1);
}

Test(segment, presence_follows_the_mapping_and_not_the_descriptor) {
    segment made;
    int presence_fd;
    OK(segment_create(&(segment_spec){.bytes = 1}, &made));
    cr_assert_not(presence_held(made.fd, PRESENCE_MAPPED));
    OK(presence_open(made.fd, PRESENCE_MAPPED, false, &presence_fd));
    void *mapped = mmap(NULL, 1, PROT_READ, MAP_SHARED, presence_fd, 0);
    close(presence_fd);
    cr_assert(presence_held(made.fd, PRESENCE_MAPPED) && !presence_held(made.fd, PRESENCE_VIEWED));
    munmap(mapped, 1);
    cr_assert_not(presence_held(made.fd, PRESENCE_MAPPED));
    segment_close(&made);
}

Test(segment, placement_on_a_made_up_machine_with_two_sockets_and_eight_gpus) {
    placement where;
    setenv("HWLOC_XMLFILE", DATA_PATH "/two_sockets.xml", 1);
    const char *gpus[] = {"0000:1B:00.0", "0000:2b:00.0", "0000:3b:00.0", "0000:4b:00.0",
                          "0000:9B:00.0", "0000:ab:00.0", "0000:bb:00.0", "0000:D8:00.0"};
    for (int gpu = 0; gpu < 8; gpu++) {
        OK(placement_resolve(gpus[gpu], &where));
        cr_assert_eq(where.node, gpu / 4);
    }
    OK(placement_resolve("1", &where));
    cr_assert_eq(where.node, 1);
    OK(placement_resolve("interleave", &where));
    cr_assert_eq(where.interleaved, 2);
    FAILS(placement_resolve("2", &where), RLSHM_E_SCHEMA, "is not a node (0-1)");
    FAILS(placement_resolve("0000:99:00.0", &where), RLSHM_E_SCHEMA, "PCI device");
}

Test(segment, interleaved_huge_pages_alternate_between_nodes) {
    for (int nodes = 1; nodes <= 8; nodes++)
        for (uint64_t huge = 0; huge < 20; huge++) {
            uint64_t page = huge * HUGE_PAGE / (uint64_t)getpagesize() +
                            placement_seed_page(&(placement){-1, nodes}, huge * HUGE_PAGE);
            cr_assert_eq(page % (uint64_t)nodes, huge % (uint64_t)nodes);
        }
}

static void *map_with_no_pool(void *stop) {
    int fd = memfd_create("huge", MFD_HUGETLB);
    while (fd >= 0 && !atomic_load((_Atomic bool *)stop))
        cr_assert_null(map_aligned((size_t)1 << 37, PROT_READ | PROT_WRITE, MAP_SHARED, fd));
    close_at(&fd);
    return NULL;
}

Test(mapping, a_mapping_that_fails_leaves_those_of_other_threads_alone, .timeout = 100) {
    _Atomic bool stop = false;
    pthread_t other;
    cr_assert_eq(pthread_create(&other, NULL, map_with_no_pool, &stop), 0);
    for (int i = 0; i < 20000; i++) {
        volatile char *own =
            mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        cr_assert_neq((char *)own, MAP_FAILED);
        own[0] = 1;
        sched_yield();
        cr_assert_eq(own[0], 1);
        munmap((char *)own, GIB);
    }
    stop = true;
    pthread_join(other, NULL);
}
