/* `rlshm doctor`: what on this machine stands in rlshm's way or slows it, and the command that fixes each.
 * It changes nothing. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <hwloc.h>
#include <liburing.h>
#include <limits.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "tools/cli/status.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define COLLAPSE 25        /* MADV_COLLAPSE */
#define ENOUGH_FILES 16448 /* for every attachment and segment that a supervisor can have */
#define SET(setting) "echo " setting " | sudo tee -a /etc/sysctl.d/rlshm.conf && sudo sysctl --system"
#define STATE_DIR_FIX "rlshm serve --state-dir /mnt/nvme/rlshm    # or set RLSHM_STATE_DIR for the service"
#define DRIVER_FIX "sudo apt install nvidia-open    # from NVIDIA's repository"

typedef enum { FINE, ADVICE, PROBLEM } verdict;

static json_t *findings;

/* Adds a finding. `fix` is left out if the verdict is FINE. */
__attribute__((format(printf, 4, 5))) static void report(const char *check, verdict verdict, const char *fix,
                                                         const char *format, ...) {
    static const char *const names[] = {"ok", "advice", "problem"};
    char text[2048], safe[sizeof text], safe_fix[sizeof text];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    json_array_append_new(findings,
                          json_pack("{ss ss ss ss?}", "check", check, "verdict", names[verdict], "found",
                                    rlshm_escape(text, safe, sizeof safe), "fix",
                                    verdict == FINE ? NULL : rlshm_escape(fix, safe_fix, sizeof safe_fix)));
}

/* Returns the first line of a file, or "". The text lasts until the next call. */
static const char *line_of(const char *path) {
    static char line[256];
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    line[strcspn(line, "\n")] = '\0';
    return line;
}

static long number_in(const char *path) {
    return strtol(line_of(path), NULL, 10);
}

static void check_kernel(void) {
    struct utsname system;
    uname(&system);
    bool is_old = strverscmp(system.release, "5.14") < 0;
    report("kernel", is_old ? PROBLEM : FINE, "sudo apt install linux-image-generic && sudo reboot",
           "Linux %s%s", system.release, is_old ? "; 5.14 is needed" : "");
}

/* Tries to collapse shared memory into a transparent huge page, as the supervisor does. */
static bool collapses(void) {
    int fd = memfd_create("rlshm-doctor", MFD_CLOEXEC);
    char *room = mmap(NULL, 2 * HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *page = room + -(uintptr_t)room % HUGE_PAGE;
    bool is_mapped = room != MAP_FAILED && ftruncate(fd, HUGE_PAGE) == 0 && write(fd, "", 1) == 1 &&
                     mmap(page, HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == page;
    bool works = is_mapped && madvise(page, HUGE_PAGE, COLLAPSE) == 0;
    if (is_mapped) /* a failure may leave a hole, which is no longer ours to unmap */
        munmap(room, 2 * HUGE_PAGE);
    close(fd);
    return works;
}

static void check_huge_pages(void) {
    long pool = number_in("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"),
         unused = number_in("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    bool is_denied = strstr(line_of("/sys/kernel/mm/transparent_hugepage/shmem_enabled"), "[deny]");
    bool is_transparent = collapses();
    report("huge pages", is_transparent || unused ? FINE : ADVICE,
           is_denied ? "echo never | sudo tee /sys/kernel/mm/transparent_hugepage/shmem_enabled"
                     : SET("vm.nr_hugepages=4096") "    # 8 GiB",
           "transparent ones %s; the hugetlb pool has %s free of %s", is_transparent ? "work" : "do not work",
           AS_SIZE(unused * HUGE_PAGE), AS_SIZE(pool * HUGE_PAGE));
}

/* Checks the supervisor's descriptor limit if one is running, since a service's limits differ from this
 * shell's. */
static void check_limits(const json_t *status) {
    struct rlimit files = {0}, sizes = {0}, space = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_FSIZE, &sizes);
    getrlimit(RLIMIT_AS, &space);
    json_int_t most = json_number(status, "kept_descriptors_limit"),
               kept = json_number(status, "kept_descriptors");
    const char *fix =
        "echo \"$USER hard nofile 65536\" | sudo tee /etc/security/limits.d/rlshm.conf    # and log in again";
    if (status)
        report("limits", most < 1024 || kept > most * 3 / 4 ? ADVICE : FINE,
               most < 8192 ? fix : "rlshm rm JOB --all",
               "the supervisor has %lld attachments and segments, of at most %lld", kept, most);
    else
        report("limits", files.rlim_max < ENOUGH_FILES ? ADVICE : FINE, fix, "a process may open %ju files",
               (uintmax_t)files.rlim_max);
    if (sizes.rlim_cur != RLIM_INFINITY)
        report("limits", PROBLEM, "ulimit -f unlimited", "no file, and so no table, may be over %s",
               AS_SIZE(sizes.rlim_cur));
    if (space.rlim_cur != RLIM_INFINITY)
        report("limits", ADVICE, "ulimit -v unlimited", "a process may map only %s", AS_SIZE(space.rlim_cur));
}

static void check_io_uring(void) {
    struct io_uring ring;
    int error = -io_uring_queue_init(8, &ring, 0);
    if (!error)
        io_uring_queue_exit(&ring);
    report("io_uring", error ? ADVICE : FINE,
           number_in("/proc/sys/kernel/io_uring_disabled")
               ? SET("kernel.io_uring_disabled=0")
               : "docker run --security-opt seccomp=PROFILE.json ...    # a profile that allows the "
                 "io_uring_* calls",
           error ? "refused (%s), so disk work is slower" : "works", strerror(error));
}

/* Quotes the text as one word of a shell command. */
static void print_quoted(FILE *to, const char *text) {
    fputc('\'', to);
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\''", to);
        else
            fputc(*text, to);
    }
    fputc('\'', to);
}

static void report_unwritable(const char *path, int error) {
    char fix[4 * PATH_MAX + 64];
    FILE *to = fmemopen(fix, sizeof fix, "w");
    fputs("sudo install -d -o $USER -m 700 -- ", to);
    print_quoted(to, path);
    fclose(to);
    report("state disk", PROBLEM, fix, "cannot write in %s: %s", path, strerror(error));
}

static void check_state_disk(const char *path) {
    struct statfs disk;
    char name[PATH_MAX + 32], second[sizeof name + 1];
    snprintf(name, sizeof name, "%s/.doctor-XXXXXX", path);
    int fd = mkostemp(name, O_CLOEXEC);
    if (fd < 0 || fstatfs(fd, &disk) < 0)
        return report_unwritable(path, errno);
    snprintf(second, sizeof second, "%s2", name);
    bool links = link(name, second) == 0, is_direct = fcntl(fd, F_SETFL, O_DIRECT) == 0;
    unlink(second);
    unlink(name);
    close(fd);
    bool is_memory = disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC;
    bool is_slow = !is_direct || disk.f_type == NFS_SUPER_MAGIC, is_full = disk.f_bavail < disk.f_blocks / 20;
    const char *flaw = "";
    if (is_memory)
        flaw = ", but is in memory, so no checkpoint outlives a reboot";
    else if (!links)
        flaw = ", but no hard links, which checkpoints need";
    else if (is_full)
        flaw = ", which is less than 5%";
    else if (is_slow)
        flaw = ", but is remote or has no O_DIRECT";
    verdict if_usable = is_slow || is_full ? ADVICE : FINE;
    report("state disk", !links || is_memory ? PROBLEM : if_usable,
           links && !is_memory && is_full ? "rlshm checkpoint JOB --list    # and --delete old ones"
                                          : STATE_DIR_FIX,
           "%s has %s free%s", path, AS_SIZE(disk.f_bavail * (uint64_t)disk.f_bsize), flaw);
}

/* Counts by PCI class and vendor, which works with no driver too. */
static int count_nvidia_cards(void) {
    glob_t found = {0};
    char path[PATH_MAX];
    int cards = 0;
    glob("/sys/bus/pci/devices/*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        snprintf(path, sizeof path, "%s/class", found.gl_pathv[i]);
        bool is_display = strncmp(line_of(path), "0x03", 4) == 0;
        snprintf(path, sizeof path, "%s/vendor", found.gl_pathv[i]);
        cards += is_display && strcmp(line_of(path), "0x10de") == 0;
    }
    globfree(&found);
    return cards;
}

static void check_gpus(void) {
    int count = 0, cards = count_nvidia_cards();
    if (rlshm_gpu_count(&count) != RLSHM_OK) {
        const char *why = rlshm_last_error();
        bool lacks_driver = strstr(why, "no NVIDIA driver"), lacks_plugin = strstr(why, "no GPU plug-in");
        if (!cards && (lacks_driver || lacks_plugin))
            return report("GPUs", FINE, NULL, "none, so no driver is needed");
        const char *fix = "sudo modprobe nvidia-uvm && nvidia-smi";
        if (lacks_plugin)
            fix = "pip install --force-reinstall --no-cache-dir .    # in rlshm's source, with nvcc on PATH";
        else if (lacks_driver || strstr(why, "too old"))
            fix = DRIVER_FIX;
        else if (getenv("CUDA_VISIBLE_DEVICES"))
            fix = "unset CUDA_VISIBLE_DEVICES";
        return report("driver", PROBLEM, fix, "%s", why);
    }
    const char *version = line_of("/sys/module/nvidia/version");
    report("driver", FINE, NULL, "%s%sworks", version, *version ? " " : "");
    bool has_nccl = count < 2 || dlopen("librlshm_nccl.so", RTLD_LAZY | RTLD_LOCAL);
    const char *nccl_text = has_nccl ? ", with NCCL" : ", but no NCCL, so replicas are filled more slowly";
    report("GPUs", has_nccl ? FINE : ADVICE,
           "pip install torch    # which brings NCCL; or sudo apt install libnccl2", "%d%s", count,
           count < 2 ? "" : nccl_text);
}

static void check_numa(void) {
    hwloc_topology_t topology;
    setenv("HWLOC_PLUGINS_PATH", "", 1); /* hwloc's plug-ins would load GPU drivers */
    if (hwloc_topology_init(&topology) < 0 || hwloc_topology_load(topology) < 0)
        return report("NUMA", PROBLEM, "sudo mount -t sysfs sysfs /sys",
                      "cannot read the machine's topology");
    int nodes = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE);
    bool balances = nodes > 1 && number_in("/proc/sys/kernel/numa_balancing") != 0;
    const char *if_several = balances ? "s, and the kernel moves pages between them, which stalls samplers"
                                      : "s; a table's numa= puts it beside its GPU";
    report("NUMA", balances ? ADVICE : FINE, SET("kernel.numa_balancing=0"), "%d node%s", nodes,
           nodes == 1 ? "" : if_several);
    hwloc_topology_destroy(topology);
}

static void check_all(const arguments *given) {
    json_auto_t *status = NULL;
    const char *named = getenv("RLSHM_SOCKET"), *state_dir = getenv("RLSHM_STATE_DIR");
    if (fetch_status(given->socket, STATUS_TIMEOUT_S, &status) == RLSHM_OK)
        report("supervisor", FINE, NULL, "rlshm %s, pid %lld, uses %s of %s", json_text(status, "version"),
               json_number(status, "pid"), SIZE_OF(status, "memory_bytes"), SIZE_OF(status, "budget_bytes"));
    else
        report("supervisor", given->socket || (named && *named) ? PROBLEM : ADVICE,
               "rlshm serve    # or: sudo systemctl enable --now rlshm@$USER", "%s", rlshm_last_error());
    EACH_IN(job, status, "jobs") {
        if (*json_text(job, "checkpoint_error"))
            report("supervisor", PROBLEM, "rlshm checkpoint JOB    # once the cause is gone",
                   "job \"%s\" is not being saved: %s", json_text(job, "name"),
                   json_text(job, "checkpoint_error"));
    }
    if (json_is_number(json_object_get(status, "state_dir_replaced_time")))
        report("supervisor", PROBLEM,
               "rlshm verify DIR    # then stop and start the supervisor to clear this",
               "its state directory was deleted or replaced while it ran. The jobs in memory are saved "
               "again, but "
               "named checkpoints, spilled data and unloaded jobs may be gone");
    check_kernel();
    check_huge_pages();
    check_limits(status);
    check_io_uring();
    if (given->state_dir)
        state_dir = given->state_dir;
    else if (status)
        state_dir = json_text(status, "state_dir");
    if (status && !given->state_dir && strstr(state_dir, "\\x"))
        report("state disk", ADVICE, "rlshm doctor --state-dir DIR",
               "not checked, since %s cannot be printed as it is", state_dir);
    else if (!status && !given->state_dir && (!state_dir || !*state_dir || *state_dir == '~'))
        report("state disk", ADVICE, "rlshm doctor --state-dir DIR",
               "not checked, since no supervisor names one");
    else if (state_dir && *state_dir && strcmp(state_dir, "none") != 0)
        check_state_disk(state_dir);
    else
        report("state disk", ADVICE, STATE_DIR_FIX,
               "none, so no checkpoints or spill, and a stop loses all jobs");
    check_gpus();
    check_numa();
}

static int run(const arguments *given) {
    if (given->word_count > 0)
        return EXIT_USAGE;
    findings = json_array();
    json_auto_t *all = json_pack("{so}", "findings", findings);
    bool has_problem = false;
    signal(SIGXFSZ, SIG_IGN); /* the checks make files */
    check_all(given);
    EACH_IN(finding, all, "findings") {
        has_problem |= json_text_equals(finding, "verdict", "problem");
        if (!given->json)
            printf("%-9s%-12s%s\n", json_text(finding, "verdict"), json_text(finding, "check"),
                   json_text(finding, "found"));
        if (!given->json && *json_text(finding, "fix"))
            printf("%21sfix: %s\n", "", json_text(finding, "fix"));
    }
    if (given->json)
        print_json(json_incref(findings));
    return has_problem;
}

const command doctor_command = {
    .name = "doctor",
    .summary = "check this machine, and say how to fix it",
    .run = run,
    .forms = {"[--state-dir DIR]"},
    .about = "Checks the supervisor, huge pages, limits, io_uring, the state disk, the "
             "driver, GPUs and NUMA. Each finding\n"
             "comes with the command that fixes it. It changes nothing, and fails "
             "only for a problem, not for advice.",
    .options = {OPTION(state_dir, "state-dir", "DIR", "the directory to check (default: the supervisor's)"),
                SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm doctor --state-dir .", "would this disk do?"}},
};
