#include "supervisor/catalogue.h"

#include "base/error.h"
#include "base/random.h"
#include "supervisor/serve.h"
#include "supervisor/service_manager.h"

#define CATALOGUE_NAME "catalogue"

catalogue_records *catalogue;

static bool inherit(segment *memory) {
    int fd = service_manager_claim(CATALOGUE_NAME);
    if (fd < 0)
        return false;
    if (segment_inherit(fd, sizeof *catalogue, memory) == RLSHM_OK) {
        catalogue = (catalogue_records *)memory->base;
        if (catalogue->magic == SEGMENT_MAGIC && catalogue->layout_version == LAYOUT_VERSION)
            return true;
        segment_close(memory);
    }
    log_line("the memory kept from before has another version's layout; starting without it");
    service_manager_remove_fd(CATALOGUE_NAME);
    return false;
}

rlshm_result catalogue_open(void) {
    static segment memory;
    if (inherit(&memory)) {
        catalogue->restarts++;
        return RLSHM_OK;
    }
    TRY(segment_create_sparse("rlshm-catalogue", sizeof *catalogue, &memory));
    catalogue = (catalogue_records *)memory.base;
    catalogue->magic = SEGMENT_MAGIC;
    catalogue->layout_version = LAYOUT_VERSION;
    catalogue->identity = random_entropy();
    /* Ids start from the clock, because clients may still send the ids of an earlier supervisor at this
     * socket. */
    catalogue->last_id = wall_clock_ns() / MICROSECOND_NS;
    return service_manager_store_fd(CATALOGUE_NAME, memory.fd);
}

uint64_t catalogue_next_id(void) {
    return ++catalogue->last_id;
}

void *catalogue_unused_record(void *records, size_t size, size_t limit, uint32_t *used) {
    for (uint32_t i = 0; i < limit; i++) {
        _Atomic uint64_t *id = (_Atomic uint64_t *)((char *)records + i * size);
        if (*id == 0) {
            *used = MAX(*used, i + 1);
            return (void *)id;
        }
    }
    return NULL;
}

job_record *catalogue_job(uint64_t id) {
    CATALOGUE_EACH(job, jobs) {
        if (job->id == id)
            return job;
    }
    return NULL;
}

job_record *catalogue_job_named(const char *name) {
    CATALOGUE_EACH(job, jobs) {
        if (strcmp(job->name, name) == 0)
            return job;
    }
    return NULL;
}
