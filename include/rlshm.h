/* rlshm: shared-memory replay tables, weights and rollouts for reinforcement learning.
 *
 * Caveats:
 *
 * - A call that can fail returns an rlshm_result. After a failure, rlshm_last_error() says what was
 *   wrong and what to do, and output arguments hold nothing of use.
 * - A `timeout_s` is in seconds. RLSHM_FOREVER means no limit; zero or less means do not wait.
 * - Every object may be used from any thread, and from a forked child, which attaches afresh on first
 *   use. Close an object only when no call on it is running. Objects may be closed in any order.
 * - Calls wait out a supervisor restart. RLSHM_E_GONE comes when none is back within 30 seconds or the
 *   call's timeout.
 * - A change that the supervisor makes is made once, and a call that fails has made none. So once a change
 * has begun, its call waits for the outcome, past its timeout if need be.
 * - The library never prints, exits or installs a signal handler. It starts threads for copies of
 *   several megabytes; RLSHM_THREADS=1 prevents that.
 */
#ifndef RLSHM_H
#define RLSHM_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RLSHM_VERSION "0.2.0"
#define RLSHM_FOREVER HUGE_VAL

#define RLSHM_MAX_NAME 200        /* bytes in the name of a job, or of a resource in it */
#define RLSHM_MAX_KEY 1024        /* bytes in a key of the store, or in the name of a queue's group */
#define RLSHM_MAX_DIMS 12         /* axes of an array, the leading axes of a batch included */
#define RLSHM_MAX_DEPTH 32        /* nesting of a tree */
#define RLSHM_MAX_NODES (1 << 20) /* containers and leaves in a tree */
#define RLSHM_MAX_FIELDS 256      /* arrays in a row */

/* Makes one of the structs of options, and records its size in it:
 *
 *     rlshm_table_open(job, "replay", &RLSHM_OPTIONS(rlshm_table_options, .capacity = 1000), &table, 10);
 *
 * A later release adds members only after `struct_bytes`, and reads no more than that many bytes, so a
 * compiled program keeps working. A `struct_bytes` of 0 means that the struct ends with that member. An older
 * library gives RLSHM_E_SCHEMA for a member that it does not know, unless the member is zero. */
#define RLSHM_OPTIONS(type, ...) ((type){__VA_ARGS__, .struct_bytes = sizeof(type)})

/* ---- Results and hooks ---- */

typedef enum {
    RLSHM_OK = 0,
    RLSHM_E_SCHEMA,      /* a wrong name, field, shape, type, option or argument */
    RLSHM_E_NO_SPACE,    /* out of memory or disk, or past a limit */
    RLSHM_E_TIMEOUT,     /* what the call waited for did not happen in time */
    RLSHM_E_NOT_FOUND,   /* no such job, resource, row, key or checkpoint */
    RLSHM_E_DENIED,      /* another user's supervisor, or a write through a read-only attachment */
    RLSHM_E_GONE,        /* no supervisor answers */
    RLSHM_E_CORRUPT,     /* a file or shared memory holds what rlshm did not write */
    RLSHM_E_INTERRUPTED, /* the `interrupted` hook ended a wait */
    RLSHM_E_SYSTEM,      /* the kernel refused for another reason */
    RLSHM_E_PEER_DIED,   /* a rank has died or left: form the group again */
    RLSHM_E_STAGE,       /* some rank reported an error */
} rlshm_result;

/* The message of this thread's latest failure. */
const char *rlshm_last_error(void);

/* Callbacks for the whole process; any may be NULL. They run on the calling thread. */
typedef struct {
    /* The call is about to sleep or to work for long: an interpreter can drop its lock. */
    void (*will_block)(void);
    /* Asked several times a second during a wait; true ends it. May call into rlshm. */
    bool (*interrupted)(void);
    /* Told once what a call waits for, after ten seconds, and of events such as the resuming of a job. May
     * call into rlshm. */
    void (*log)(const char *message);
    /* Memory for a copy of a megabyte or more, aligned to a page, or NULL. `*owner` is what release() gets,
     * on any thread. Memory that is used again saves the page faults, which cost more than the copy. */
    void *(*allocate)(size_t bytes, void **owner);
    void (*release)(void *owner);
} rlshm_hooks;

/* Call this before other threads use the library. */
void rlshm_set_hooks(const rlshm_hooks *hooks);

/* Reads "8G", "8GiB", "8 gb", "1.5T" or a number of bytes. Every unit is a power of 1024. */
rlshm_result rlshm_parse_size(const char *text, uint64_t *bytes);

/* Reads "90s", "10 min", "1.5h", "2d" or a number of seconds. "never" is RLSHM_FOREVER. */
rlshm_result rlshm_parse_duration(const char *text, double *seconds);

#define RLSHM_SIZE_TEXT 24
/* Writes "56.5 GiB" or the like. Returns `text`. */
const char *rlshm_format_size(uint64_t bytes, char text[RLSHM_SIZE_TEXT]);

/* Copies as much of a key or other text as fits in `size`, which is at least 1, with control characters and
 * bytes that are not UTF-8 written as \xNN. Returns `out`. */
const char *rlshm_escape(const char *text, char *out, size_t size);

/* ---- Arrays and trees ---- */

typedef enum {
    RLSHM_BOOL = 1,
    RLSHM_INT8,
    RLSHM_INT16,
    RLSHM_INT32,
    RLSHM_INT64,
    RLSHM_UINT8,
    RLSHM_UINT16,
    RLSHM_UINT32,
    RLSHM_UINT64,
    RLSHM_FLOAT16,
    RLSHM_FLOAT32,
    RLSHM_FLOAT64,
    RLSHM_BFLOAT16,
    RLSHM_FLOAT8_E4M3FN,
    RLSHM_FLOAT8_E5M2,
} rlshm_dtype;

const char *rlshm_dtype_name(rlshm_dtype dtype); /* NULL for a value that is no type */
size_t rlshm_dtype_size(rlshm_dtype dtype);      /* 0 for a value that is no type */

/* Where memory is: the host, or a GPU by this process's CUDA ordinal. */
#define RLSHM_HOST 0
#define RLSHM_CUDA(ordinal) ((ordinal) + 1)

typedef struct {
    void *data;
    rlshm_dtype dtype;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in bytes; NULL means row-major and dense */
    int device;             /* RLSHM_HOST or RLSHM_CUDA(n) */
} rlshm_array;

typedef enum {
    RLSHM_ARRAY = 0,
    RLSHM_DICT,
    RLSHM_LIST,
    RLSHM_TUPLE,
    RLSHM_NONE,
    RLSHM_FLAG,    /* a bool, in `integer` */
    RLSHM_INTEGER, /* in `integer` */
    RLSHM_REAL,    /* in `real` */
    RLSHM_TEXT,    /* UTF-8, in `bytes` */
    RLSHM_BYTES,   /* in `bytes` */
} rlshm_kind;

/* What a node is beyond its kind. A reader that ignores forms still gets every value. */
typedef enum {
    RLSHM_FORM_PLAIN = 0,
    RLSHM_FORM_NAMED,       /* a tuple whose children have keys; two of these are matched by key */
    RLSHM_FORM_BATCH,       /* a dict with a batch size, in `array.ndim` and `array.shape` */
    RLSHM_FORM_SCALAR,      /* a NumPy scalar: a real, or an array with no axes */
    RLSHM_FORM_BIG_INTEGER, /* text that is an integer in hexadecimal, such as "-0x1f" */
    /* An array that views leave out, and that only a model with its key loads. Hidden arrays are the last
     * children of a dict at the root. */
    RLSHM_FORM_HIDDEN,
    RLSHM_FORM_CONVERTIBLE, /* an array of a model to bind, which takes any floating-point type */
} rlshm_form;

/* A tree is an array of nodes: the root, then each child followed by its own descendants.
 *
 *     rlshm_node row[] = {
 *         {.kind = RLSHM_DICT, .children = 2},
 *         {.key = "obs", .array = {obs, RLSHM_FLOAT32, 1, (int64_t[]){4}}},
 *         {.key = "done", .array = {&done, RLSHM_BOOL}},
 *     };
 *     rlshm_tree tree = {row, 3};
 */
typedef struct {
    rlshm_kind kind;
    uint32_t children;
    const char *key; /* its key in a dict, or NULL where that key is the integer `index` */
    int64_t index;
    union {
        rlshm_array array;
        int64_t integer;
        double real;
        struct {
            const char *data;
            size_t size;
        } bytes;
    };
    uint8_t form; /* an rlshm_form */
} rlshm_node;

typedef struct {
    const rlshm_node *nodes;
    size_t count;
} rlshm_tree;

/* Writes the path of a node, such as "next.reward", for use in a message. Returns `buffer`. */
const char *rlshm_tree_path(const rlshm_tree *tree, size_t node, char *buffer, size_t size);

/* ---- GPUs ----
 *
 * Any array may be on a GPU. CUDA is loaded when the first such array or option is met. Work on a GPU is
 * ordered after what the calling thread's stream there holds, and the current device is left as it was. A
 * call returns once that work is done, except a sample or a read, whose copy may still be in the stream. */

#define RLSHM_MAX_GPUS 64

/* This thread's cudaStream_t on a device, from now on. At first it is the default stream. */
void rlshm_use_stream(int device, void *stream);
/* How many GPUs this process can use. If none, the error says why. */
rlshm_result rlshm_gpu_count(int *count);

/* ---- Supervisors ----
 *
 * A NULL `socket` means $RLSHM_SOCKET or, if that is not set, this user's service. */

typedef struct rlshm_supervisor rlshm_supervisor;

typedef struct {
    const char *executable;                    /* default: "rlshm" on $PATH */
    const char *state_dir;                     /* default: none */
    uint64_t memory_bytes;                     /* default: as for `rlshm serve` */
    double checkpoint_every_s, unload_after_s; /* the same; RLSHM_FOREVER means never */
    uint64_t gpu_memory_bytes;                 /* the same */
    size_t struct_bytes;                       /* see RLSHM_OPTIONS() */
} rlshm_serve_options;

/* Starts a private supervisor, which ends when it is stopped or this process ends. */
rlshm_result rlshm_serve(const rlshm_serve_options *options, rlshm_supervisor **supervisor);
const char *rlshm_supervisor_socket(const rlshm_supervisor *supervisor);
/* Waits for it to end and frees the object. In a forked child it only frees the object. It fails if the
 * supervisor could not take its last checkpoints. */
rlshm_result rlshm_supervisor_stop(rlshm_supervisor *supervisor);

/* The supervisor and all its jobs as a JSON object. Release the text with free(). */
rlshm_result rlshm_status(const char *socket, char **json, double timeout_s);

/* ---- Jobs ---- */

typedef struct rlshm_job rlshm_job;
/* A tree with its data, which lasts until the view is closed. */
typedef struct rlshm_view rlshm_view;

/* RLSHM_REPLACE first destroys the job if it exists. */
typedef enum { RLSHM_OPEN_OR_CREATE = 0, RLSHM_NEW, RLSHM_OPEN, RLSHM_REPLACE } rlshm_mode;

typedef struct {
    const char *socket;
    rlshm_mode mode;
    bool read_only; /* never creates, and refuses every write */
    /* Does not bring the job back from its checkpoint until its contents are first used, so that another
     * checkpoint can be restored in place of a damaged one. */
    bool defer_load;
    bool force; /* with RLSHM_REPLACE: even if another process is attached */
    /* Stored with a job that has none. If the job has another, RLSHM_E_SCHEMA names what differs. */
    const rlshm_tree *config;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_attach_options;

/* A job that is only on disk comes back from its newest checkpoint. `options` may be NULL. */
rlshm_result rlshm_attach(const char *name, const rlshm_attach_options *options, rlshm_job **job,
                          double timeout_s);
/* The attachment lasts until its tables, weights and views are closed too. */
void rlshm_job_close(rlshm_job *job);

const char *rlshm_job_name(const rlshm_job *job);
const char *rlshm_job_handle(const rlshm_job *job);
bool rlshm_job_resumed(const rlshm_job *job); /* the job existed before this attachment */

/* This job as a JSON object. Release the text with free(). */
rlshm_result rlshm_job_status(rlshm_job *job, char **json, double timeout_s);

/* A copy of the job's config, or NULL if it has none. */
rlshm_result rlshm_job_config(rlshm_job *job, rlshm_view **config, double timeout_s);
rlshm_result rlshm_job_set_config(rlshm_job *job, const rlshm_tree *config, double timeout_s);

/* RLSHM_E_DENIED while another process that can write has it open, unless it is forced. */
rlshm_result rlshm_job_remove(rlshm_job *job, const char *name, double timeout_s);
rlshm_result rlshm_job_force_remove(rlshm_job *job, const char *name, double timeout_s);
/* Frees all but the checkpoints that were asked for. The job then attaches empty. RLSHM_E_DENIED while
 * another process that can write is attached, unless it is forced. */
rlshm_result rlshm_job_destroy(rlshm_job *job, double timeout_s);
rlshm_result rlshm_job_force_destroy(rlshm_job *job, double timeout_s);

/* ---- Checkpoints ----
 *
 * They need a supervisor with a state directory. */

typedef struct {
    const char *name;    /* default: "manual-<number>". An older checkpoint of that name is replaced */
    bool full;           /* write anew all that is in memory, and read spilled files before sharing them */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_checkpoint_options;

/* Saves everything in the job as it is at one instant. It is durable on return. `options` and `name` may
 * be NULL. After a timeout there is no such checkpoint. */
rlshm_result rlshm_job_checkpoint(rlshm_job *job, const rlshm_checkpoint_options *options,
                                  char name[RLSHM_MAX_NAME + 1], double timeout_s);
/* The same in two calls. The first returns once the instant has passed. */
rlshm_result rlshm_job_checkpoint_begin(rlshm_job *job, const rlshm_checkpoint_options *options,
                                        uint64_t *ticket, double timeout_s);
rlshm_result rlshm_job_checkpoint_result(rlshm_job *job, uint64_t ticket, char name[RLSHM_MAX_NAME + 1],
                                         double timeout_s);

/* The job's checkpoints as a JSON array, oldest first. Release the text with free(). */
rlshm_result rlshm_job_checkpoints(rlshm_job *job, char **json, double timeout_s);
rlshm_result rlshm_job_delete_checkpoint(rlshm_job *job, const char *name, double timeout_s);
/* Replaces the job's contents with a checkpoint's; NULL means the one that it would come back from. It is
 * refused while another process that can write is attached. After a failure the job is as it was. */
rlshm_result rlshm_job_restore(rlshm_job *job, const char *name, double timeout_s);
/* The same for a damaged checkpoint or journal: loads all that is whole, and lists what is lost as a JSON
 * array. Release the text with free(). */
rlshm_result rlshm_job_salvage(rlshm_job *job, const char *name, char **json, double timeout_s);

/* Its texts are printable, and last until the hook returns. */
typedef struct {
    const char *path, *job, *name; /* the last two are empty if they cannot be read */
    uint64_t bytes;
    const char *damage; /* NULL if it is whole */
    bool is_journal;    /* `name` is then that of its queue */
} rlshm_verdict;

/* Any member may be NULL. */
typedef struct {
    void (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes); /* of one checkpoint */
    void (*checked)(void *context, const rlshm_verdict *verdict);
    void *context;
} rlshm_verify_hooks;

/* Reads every checkpoint in a state directory, a job's directory or a checkpoint's, with no supervisor.
 * RLSHM_E_CORRUPT if any cannot be loaded. `hooks` may be NULL. */
rlshm_result rlshm_verify(const char *path, const rlshm_verify_hooks *hooks);

/* ---- Replay tables ---- */

typedef struct rlshm_table rlshm_table;
typedef struct rlshm_writer rlshm_writer;

/* Holds samplers and writers to a ratio. A member at zero is no limit. */
typedef struct {
    uint64_t min_size;         /* samples wait for this many rows */
    double samples_per_insert; /* rows sampled for each row written beyond those */
    double tolerance;          /* how many sampled rows either side may be ahead; 0 chooses enough */
} rlshm_limits;

/* A field whose frames are stored once. Rows are still written and read whole. */
typedef struct {
    const char *field; /* its path */
    int frames;        /* how many it stacks; 0 means 1 */
    const char *next;  /* the path of the field that has its next value, or NULL */
} rlshm_frame_stack;

typedef enum { RLSHM_END_UNSPECIFIED, RLSHM_END_ANY, RLSHM_END_ALL } rlshm_end_rule;

typedef enum {
    RLSHM_MIN_SIZE = 1,
    RLSHM_SAMPLES_PER_INSERT = 2,
    RLSHM_TOLERANCE = 4,
    RLSHM_ALPHA = 8,
} rlshm_table_option;

/* Members left at zero take the default in a new table, and accept whatever an existing one has. */
typedef struct {
    uint64_t capacity;      /* rows; without it the table is opened, never created */
    const rlshm_tree *like; /* one row: its keys, types and shapes. The data is not read */
    const char *backing;    /* "auto", "hugetlb", "memory" or "file" */
    const char *numa; /* a node number, "interleave", or a device to be near: "cuda:0" or a PCI address */
    /* Paths of the fields that end an episode, then NULL. An empty list means one endless stream. */
    const char *const *episode_end;
    uint64_t memory_bytes; /* keep this much in memory, and spill the older rows to disk */
    bool prioritized;      /* a row is drawn in proportion to (its priority + 1e-8) ^ alpha */
    double alpha;
    const rlshm_frame_stack *frame_stacks; /* ends with one whose field is NULL */
    int frame_axis;                        /* of the frames in those fields; -1 is the last */
    rlshm_limits limits;
    /* Of this object alone: its writes wait for no sampler, and no sampler is owed anything for them. */
    bool is_preloading;
    /* For n-step returns, where the fields' names do not say: the paths of the field that is set when an
     * episode terminates and of the one that is set at a time limit, each "" if there is none; and the paths
     * of the fields that hold next values, then NULL. */
    const char *terminated, *truncated;
    const char *const *next_fields;
    /* Whether any element of a field that ends episodes must be set, or all. Needed if they can differ. */
    rlshm_end_rule end_rule;
    unsigned absent;     /* rlshm_table_option bits: an existing table must not have those */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_table_options;

/* Creates or opens. With no capacity it waits for the table to be created. `options` may be NULL. */
rlshm_result rlshm_table_open(rlshm_job *job, const char *name, const rlshm_table_options *options,
                              rlshm_table **table, double timeout_s);
void rlshm_table_close(rlshm_table *table);

const char *rlshm_table_name(const rlshm_table *table);
const char *rlshm_table_handle(const rlshm_table *table);
uint64_t rlshm_table_capacity(const rlshm_table *table);
double rlshm_table_alpha(const rlshm_table *table); /* negative unless it is prioritized */

rlshm_result rlshm_table_limits(rlshm_table *table, rlshm_limits *limits, double timeout_s);
/* For all its clients, from now on. */
rlshm_result rlshm_table_set_limits(rlshm_table *table, const rlshm_limits *limits, double timeout_s);
/* The same for only the members in `which`, a set of rlshm_table_option bits. The others stay as they are,
 * except that the tolerance is lifted with samples_per_insert. */
rlshm_result rlshm_table_change_limits(rlshm_table *table, const rlshm_limits *limits, unsigned which,
                                       double timeout_s);

/* Replaces it, for all its clients, with an empty table of the same options. */
rlshm_result rlshm_table_clear(rlshm_table *table, double timeout_s);

/* Whether its fields are fixed yet. */
rlshm_result rlshm_table_defined(rlshm_table *table, bool *defined, double timeout_s);
/* Fixes the fields of a table that has none yet, or checks them against those it has. */
rlshm_result rlshm_table_define(rlshm_table *table, const rlshm_tree *like, double timeout_s);

/* One row as a tree without data, valid until the table is closed. Waits for the fields to be fixed.
 *
 * Every `fields` argument below has one array for each array of this tree, in the same order: that of
 * `like` if this object was given one before it learned the fields, else that of the table's creator. */
rlshm_result rlshm_table_schema(rlshm_table *table, const rlshm_tree **schema, double timeout_s);

/* Writes go to the table object's own stream. An array of another type is converted where its kind allows
 * and its values fit. A refused write stores nothing. A write waits only for the table's limits and for rows
 * that the disk still needs; if that wait fails, its first rows may have been stored, and `ids` has -1
 * for each of the others. Threads that take turns within an episode need a writer.
 *
 * `priority` has one number, or one for each row. If it is NULL, the rows of a prioritized table get the
 * largest priority that any of its rows was given, or 1. `id` and `ids` may be NULL. */
rlshm_result rlshm_table_append(rlshm_table *table, const rlshm_array *fields, const rlshm_array *priority,
                                int64_t *id, double timeout_s);
/* Each array has one more, leading axis: time. */
rlshm_result rlshm_table_extend(rlshm_table *table, const rlshm_array *fields, int64_t steps,
                                const rlshm_array *priority, int64_t *ids, double timeout_s);
rlshm_result rlshm_table_end_episode(rlshm_table *table, double timeout_s);

#define RLSHM_PLAIN_ROWS 0 /* as `envs`: one stream from any thread, whose arrays have no axis for it */

/* A writer with one stream for each environment. `mask` is NULL or has one byte for each row, zero to
 * leave it out; `ids` then has -1 there. Both are dense and shaped like the leading axes. */
rlshm_result rlshm_table_writer(rlshm_table *table, int64_t envs, rlshm_writer **writer);
void rlshm_writer_close(rlshm_writer *writer);
/* Each array is [envs, ...]. */
rlshm_result rlshm_writer_append(rlshm_writer *writer, const rlshm_array *fields, const uint8_t *mask,
                                 const rlshm_array *priority, int64_t *ids, double timeout_s);
/* Each array is [envs, steps, ...]. */
rlshm_result rlshm_writer_extend(rlshm_writer *writer, const rlshm_array *fields, int64_t steps,
                                 const uint8_t *mask, const rlshm_array *priority, int64_t *ids,
                                 double timeout_s);
#define RLSHM_ALL_ENVS (-1)
rlshm_result rlshm_writer_end_episode(rlshm_writer *writer, int64_t env, double timeout_s);

/* Samples are drawn with replacement, uniformly or by priority, into dense arrays of the fields' own types.
 * They wait for data and for the table's limits. `ids` may be NULL. */
rlshm_result rlshm_table_sample(rlshm_table *table, int64_t count, const rlshm_array *fields, int64_t *ids,
                                double timeout_s);
/* Consecutive rows of one episode and one stream. Each array is [slices, length, ...]. */
rlshm_result rlshm_table_sample_slices(rlshm_table *table, int64_t slices, int64_t length,
                                       const rlshm_array *fields, int64_t *ids, double timeout_s);

/* One pass, in random order, over the rows that are stored at its start. One thread uses it at a time. */
typedef struct rlshm_epoch rlshm_epoch;
/* Waits for the table's min_size. */
rlshm_result rlshm_table_epoch(rlshm_table *table, rlshm_epoch **epoch, double timeout_s);
/* At most this many of its rows are still to come. */
int64_t rlshm_epoch_left(const rlshm_epoch *epoch);
void rlshm_epoch_close(rlshm_epoch *epoch);

typedef struct {
    int64_t count;     /* of rows, or of slices */
    int64_t slice_len; /* 0 for rows. A slice has the priority of its first row */
    bool pad;          /* a shorter episode is one slice too, filled up with zeros and ids of -1 */
    bool by_episode;   /* choose an episode uniformly, and then a slice in it */
    double beta;       /* of the weights */
    /* Unless this is 0: the reward is summed over so many steps or to the episode's end, and the fields that
     * tell what comes next are those of the last step. A row is drawn only once all those are written. */
    int64_t n_step;
    double gamma;
    const char *reward;  /* its path; default: "next.reward", else "reward" or "rewards" */
    rlshm_epoch *epoch;  /* take its next rows, but for those that are gone or cannot be drawn */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_sample_options;

/* All but `fields` may be NULL. */
typedef struct {
    const rlshm_array *fields;
    int64_t *ids;
    float *weights;   /* for each row or slice of a prioritized table: (its chance / the least) ^ -beta */
    float *discounts; /* for each row, with n_step: gamma ^ steps, or 0 after termination */
    bool *mask;       /* for each row: false for padding */
    int device;       /* of the last three */
    int64_t count;    /* set by the call: fewer than were asked for only at the end of an epoch */
} rlshm_batch;

/* Any kind of sample. */
rlshm_result rlshm_table_draw(rlshm_table *table, const rlshm_sample_options *options, rlshm_batch *batch,
                              double timeout_s);

/* `priorities` has one number, one for each id, or one for each index of the ids' first axis. Ids whose rows
 * are gone are skipped, as are those that this object gave out just before a restore or a clear took their
 * rows. A negative or non-finite number is refused with nothing changed. */
rlshm_result rlshm_table_update_priorities(rlshm_table *table, const rlshm_array *ids,
                                           const rlshm_array *priorities, double timeout_s);
/* To about seven digits; NaN for a row that is gone. */
rlshm_result rlshm_table_priorities(rlshm_table *table, const int64_t *ids, int64_t count, double *priorities,
                                    double timeout_s);

/* Makes this object's samples repeatable. A forked child is unseeded. */
void rlshm_table_seed(rlshm_table *table, uint64_t seed);

/* The number of stored rows. */
rlshm_result rlshm_table_size(rlshm_table *table, int64_t *size, double timeout_s);
/* The next id: the number of rows ever written, and of ids that interrupted writes have left without one. */
rlshm_result rlshm_table_written(rlshm_table *table, int64_t *written, double timeout_s);
/* The ids of the stored rows, oldest first. Release them with free(). */
rlshm_result rlshm_table_ids(rlshm_table *table, int64_t **ids, int64_t *count, double timeout_s);
/* The same, and for each row its episode: the id of that one's first stored row, or its own if threads
 * left its order unknown. Release both with free(). */
rlshm_result rlshm_table_episodes(rlshm_table *table, int64_t **ids, int64_t **episodes, int64_t *count,
                                  double timeout_s);
/* RLSHM_E_NOT_FOUND if any of the rows is not stored. */
rlshm_result rlshm_table_read(rlshm_table *table, const int64_t *ids, int64_t count,
                              const rlshm_array *fields, double timeout_s);

/* ---- Views ---- */

const rlshm_tree *rlshm_view_tree(const rlshm_view *view);
/* The tree as it is stored, with its hidden arrays. */
const rlshm_tree *rlshm_view_whole_tree(const rlshm_view *view);
uint64_t rlshm_view_version(const rlshm_view *view); /* of weights */
void rlshm_view_close(rlshm_view *view);

/* ---- Rank groups ----
 *
 * Every rank makes the same calls in the same order, from one thread at a time. If ranks disagree on a call,
 * a type or a shape, or one has a bad argument, all get an error, and the group goes on. Once a rank has
 * died, closed the group or given up a wait, all get RLSHM_E_PEER_DIED until they join again; arrays may then
 * be half done. */

typedef struct rlshm_group rlshm_group;

/* Does not wait for the others. A negative rank or size is that in $RANK or $WORLD_SIZE, or where there are
 * several machines in $LOCAL_RANK or $LOCAL_WORLD_SIZE. */
rlshm_result rlshm_group_join(rlshm_job *job, const char *name, int rank, int world_size, rlshm_group **group,
                              double timeout_s);
void rlshm_group_close(rlshm_group *group);
int rlshm_group_rank(const rlshm_group *group);
int rlshm_group_size(const rlshm_group *group);
/* How many of `count` members are this rank's: those from its rank on, in steps of the group's size. */
int64_t rlshm_group_shard(const rlshm_group *group, int64_t count);

rlshm_result rlshm_group_barrier(rlshm_group *group, double timeout_s);

/* These two work in place on the arrays of a tree. If each rank's are dense and on a GPU of its own, they go
 * through NCCL. Otherwise terms are taken in rank order, so every rank gets the same bits on every run. */
typedef enum { RLSHM_SUM, RLSHM_MEAN, RLSHM_MIN, RLSHM_MAX } rlshm_reduction;
rlshm_result rlshm_group_broadcast(rlshm_group *group, const rlshm_tree *tree, int root, double timeout_s);
rlshm_result rlshm_group_all_reduce(rlshm_group *group, const rlshm_tree *tree, rlshm_reduction how,
                                    double timeout_s);

/* Sums those gradients that some rank has, and marks them as present. One that this rank lacks holds zeros.
 */
rlshm_result rlshm_group_sum_gradients(rlshm_group *group, const rlshm_array *gradients, bool *is_present,
                                       size_t count, double timeout_s);

/* Any trees. `values` gets a copy of each rank's; close each. */
rlshm_result rlshm_group_all_gather(rlshm_group *group, const rlshm_tree *value, rlshm_view **values,
                                    double timeout_s);
/* The same, unless some rank has an `error`: all then get RLSHM_E_STAGE, with one text. */
rlshm_result rlshm_group_gather_stage(rlshm_group *group, const char *stage, const rlshm_tree *value,
                                      const char *error, rlshm_view **values, double timeout_s);

/* How many steps this rank has taken. A call that failed before it took one is unknown to the others. */
uint64_t rlshm_group_steps(const rlshm_group *group);
/* In place of a call that this rank cannot make: the others' fails as RLSHM_E_SCHEMA, with this reason. */
rlshm_result rlshm_group_abstain(rlshm_group *group, const char *reason, double timeout_s);

/* ---- Weights ---- */

typedef struct rlshm_weights rlshm_weights;

typedef struct {
    int device; /* a GPU to keep the versions on. It can be chosen until the first is published */
    /* Share them by cudaIpcMemHandle_t, as on a GPU that has no other way. Such versions do not outlive the
     * supervisor, and views of them are copies. */
    bool legacy_ipc;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_weights_options;

/* Creates or opens. A read-only attachment waits for the weights to be created, if it has a time limit.
 * `options` may be NULL. */
rlshm_result rlshm_weights_open(rlshm_job *job, const char *name, const rlshm_weights_options *options,
                                rlshm_weights **weights, double timeout_s);
void rlshm_weights_close(rlshm_weights *weights);

const char *rlshm_weights_name(const rlshm_weights *weights);
const char *rlshm_weights_handle(const rlshm_weights *weights);

/* Stores the next version: 1, 2, 3 and so on. If readers hold the memory that it needs, it waits for them
 * until a finite timeout, and not at all with RLSHM_FOREVER; then it gives RLSHM_E_NO_SPACE. Arrays that are
 * the same memory are stored once. A `dtype` other than 0 is what floating-point arrays of 16 bits or more
 * are cast to. */
rlshm_result rlshm_weights_publish(rlshm_weights *weights, const rlshm_tree *tree, rlshm_dtype dtype,
                                   uint64_t *version, double timeout_s);

/* Where an array lies in a larger one. Both have its number of axes, or are NULL if it is whole. */
typedef struct {
    const int64_t *whole_shape, *offset;
} rlshm_shard;

typedef enum { RLSHM_DIGEST_ON_HOST, RLSHM_DIGEST_ALWAYS, RLSHM_DIGEST_NEVER } rlshm_digest;

typedef struct {
    rlshm_dtype dtype;
    const rlshm_shard *shards; /* NULL, or one for each node */
    /* All its ranks call this, and each writes its shards. The lowest rank writes what several have. */
    rlshm_group *group;
    uint64_t version;    /* its number, which must be above the newest; 0 for the next */
    rlshm_digest digest; /* by default there is one unless the version is kept on a GPU */
    /* NULL, or one for each node: the type to store that array as in place of `dtype`, or 0 for its own. */
    const rlshm_dtype *dtypes;
    /* For ranks that each publish the same arrays with no group. If another attachment's newest version has
     * the same digest, and this one has not yet been given its number, that number is the result. */
    bool merges_repeats;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_publish_options;

rlshm_result rlshm_weights_publish_with(rlshm_weights *weights, const rlshm_tree *tree,
                                        const rlshm_publish_options *options, uint64_t *version,
                                        double timeout_s);

/* The newest version; 0 before the first. */
rlshm_result rlshm_weights_version(rlshm_weights *weights, uint64_t *version, double timeout_s);
/* Waits for `version` or a later one. `newest` may be NULL. */
rlshm_result rlshm_weights_wait(rlshm_weights *weights, uint64_t version, uint64_t *newest, double timeout_s);
/* For a reader that has version `had`: waits for a first version, and says whether there is one to take.
 * There also is if the weights were restored or made anew since this object last took any. If there is
 * none, the reader counts as having the newest. */
rlshm_result rlshm_weights_check(rlshm_weights *weights, uint64_t had, uint64_t *newest, bool *is_new,
                                 double timeout_s);
/* Waits until that many live attachments have pulled, bound or viewed `version` or a later one. A view by
 * this attachment does not count, nor does a view of a version by its publisher. */
rlshm_result rlshm_weights_wait_adopted(rlshm_weights *weights, uint64_t version, int readers,
                                        double timeout_s);

/* pull, bind and view wait for a first version. Keys and shapes are checked before anything changes.
 *
 * pull copies the newest version into the arrays of `into`, casting between floating-point types. If
 * `values` is not NULL, it gets a view with the plain values of that version, and no array data. */
rlshm_result rlshm_weights_pull(rlshm_weights *weights, const rlshm_tree *into, uint64_t *version,
                                rlshm_view **values, double timeout_s);

typedef struct {
    const rlshm_shard *shards; /* NULL, or one for each node */
    rlshm_group *group;        /* all its ranks call this, and get one version */
    bool check;                /* RLSHM_E_CORRUPT, with nothing copied, unless the version has its digest */
    size_t struct_bytes;       /* see RLSHM_OPTIONS() */
} rlshm_pull_options;

rlshm_result rlshm_weights_pull_with(rlshm_weights *weights, const rlshm_tree *into,
                                     const rlshm_pull_options *options, uint64_t *version,
                                     rlshm_view **values, double timeout_s);

/* The newest version on a device, kept until the view is closed. There is no copy if the version is kept
 * there or, on a GPU, can be replicated there. A write through a view stays in this process; on a GPU it
 * is a CUDA error. Closing a view on a GPU waits for all that this process has queued there. */
#define RLSHM_WHERE_KEPT (-1)
rlshm_result rlshm_weights_view(rlshm_weights *weights, int device, rlshm_view **view, double timeout_s);

/* As view, checked against a model, for the caller to point the model at: the view's tree has the order
 * of `model`. `copied` is NULL or has a byte for each node; an array marked there is copied into, as by
 * pull. The others must be on one device, and have the stored type unless they are convertible and at
 * least one has it. Once the model has moved and the view
 * before is closed, call rlshm_weights_adopt(). */
rlshm_result rlshm_weights_bind(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                rlshm_view **view, double timeout_s);

/* Counts this attachment as having `version`, as pull and view do by themselves. */
void rlshm_weights_adopt(rlshm_weights *weights, uint64_t version);

/* ---- The keyed store ----
 *
 * Objects are any trees. They spill to disk when memory is short, and are never evicted. */

/* Replaces what the key had, atomically. */
rlshm_result rlshm_job_put(rlshm_job *job, const char *key, const rlshm_tree *value, double timeout_s);
/* Keeps what the key has, if anything. */
rlshm_result rlshm_job_add(rlshm_job *job, const char *key, const rlshm_tree *value, bool *added,
                           double timeout_s);

/* These two wait for the key, or with a timeout of 0 give RLSHM_E_NOT_FOUND.
 *
 * get gives a copy that is the caller's to change. With `into`, it fills the arrays of that, as a pull does,
 * and the view has only the plain values. */
rlshm_result rlshm_job_get(rlshm_job *job, const char *key, const rlshm_tree *into, rlshm_view **value,
                           double timeout_s);
/* There is no copy, unless the object is small or on disk. A write through it stays in this process. */
rlshm_result rlshm_job_view(rlshm_job *job, const char *key, rlshm_view **value, double timeout_s);

rlshm_result rlshm_job_contains(rlshm_job *job, const char *key, bool *found, double timeout_s);
rlshm_result rlshm_job_delete(rlshm_job *job, const char *key, double timeout_s);

/* Texts one after another, each with its NUL. Release `text` with free(). */
typedef struct {
    char *text;
    size_t count;
} rlshm_names;

/* In the order of their bytes. */
rlshm_result rlshm_job_keys(rlshm_job *job, const char *prefix, rlshm_names *keys, double timeout_s);

/* ---- Shared trees ---- */

typedef struct rlshm_shared rlshm_shared;

/* Members left at zero take the default in a new one, and accept whatever an existing one has. */
typedef struct {
    const rlshm_tree *like; /* its arrays and their first values; without it, it is opened, never created */
    int64_t count;          /* stacks so many, along a new first axis */
    const char *backing;    /* "memory" or "file" */
    int device;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_shared_options;

/* Waits until it has its first values. `options` may be NULL. */
rlshm_result rlshm_shared_open(rlshm_job *job, const char *name, const rlshm_shared_options *options,
                               rlshm_shared **shared, double timeout_s);
void rlshm_shared_close(rlshm_shared *shared);
const char *rlshm_shared_name(const rlshm_shared *shared);
const char *rlshm_shared_handle(const rlshm_shared *shared);
int64_t rlshm_shared_count(const rlshm_shared *shared); /* 0 unless it is a stack */

/* Its arrays, to be written in place. A forked child shares them too. The view's version is the generation.
 */
rlshm_result rlshm_shared_map(rlshm_shared *shared, rlshm_view **view, double timeout_s);
/* It changes when the name comes to mean other memory, as after a restore. */
rlshm_result rlshm_shared_edition(rlshm_shared *shared, uint64_t *generation, double timeout_s);

/* ---- Rollout queues ---- */

typedef struct rlshm_queue rlshm_queue;
typedef struct rlshm_lease rlshm_lease;

/* What a put does whose group and index a writer that is still attached has used for other content. */
typedef enum {
    RLSHM_REPEATS_REFUSE = 1, /* the default: RLSHM_E_SCHEMA */
    RLSHM_REPEATS_SKIP,       /* it adds nothing */
    RLSHM_REPEATS_NEW,        /* it goes into a new group of that name */
} rlshm_repeats;

typedef enum {
    RLSHM_MAX_LAG = 1,
    RLSHM_CAPACITY = 2,
    RLSHM_MAX_ATTEMPTS = 4,
    RLSHM_EXPIRE = 8,
} rlshm_queue_option;

/* Members left at zero take the default in a new queue, and accept whatever an existing one has. */
typedef struct {
    int64_t group_size;   /* default: 1 */
    const char *weights;  /* their name. A group is dropped once its oldest sample is more than... */
    int64_t max_lag;      /* ...so many versions behind them */
    bool durable;         /* every change that has returned survives power loss */
    int64_t capacity;     /* a new group waits while so many whole ones are unacknowledged */
    int64_t max_attempts; /* a group is set aside once so many leases of it have failed */
    double expire_s;      /* or once it has been incomplete so long */
    rlshm_repeats repeats;
    unsigned absent;     /* rlshm_queue_option bits: an existing queue must not have those */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_queue_options;

/* Creates or opens. `options` may be NULL, and can still be chosen until the first put. */
rlshm_result rlshm_queue_open(rlshm_job *job, const char *name, const rlshm_queue_options *options,
                              rlshm_queue **queue, double timeout_s);
void rlshm_queue_close(rlshm_queue *queue);
const char *rlshm_queue_name(const rlshm_queue *queue);
const char *rlshm_queue_handle(const rlshm_queue *queue);

/* A repeat of a group and an index adds nothing, also once the group is finished, if it has the same content
 * or its first writer is gone; otherwise see rlshm_repeats. A NULL `group` is a new one. A negative version
 * is none. `added` may be NULL. */
rlshm_result rlshm_queue_put(rlshm_queue *queue, const rlshm_tree *sample, const char *group, int64_t index,
                             int64_t version, bool *added, double timeout_s);

/* Waits for so many whole groups; from a queue that has ended, there may be fewer. With `ranks`, all of those
 * call this and rlshm_lease_finish(), and get the same groups. */
rlshm_result rlshm_queue_take(rlshm_queue *queue, int64_t count, rlshm_group *ranks, rlshm_lease **lease,
                              double timeout_s);

typedef struct {
    const char *name;
    int64_t size;
    const int64_t *versions;
} rlshm_rollouts;

int64_t rlshm_lease_count(const rlshm_lease *lease);
const rlshm_rollouts *rlshm_lease_group(const rlshm_lease *lease, int64_t group);
/* A copy. */
rlshm_result rlshm_lease_sample(rlshm_lease *lease, int64_t group, int64_t index, rlshm_view **sample,
                                double timeout_s);
/* Acknowledges its groups or, with an `error`, has them handed out again. If another rank has one, this gives
 * RLSHM_E_STAGE. */
rlshm_result rlshm_lease_finish(rlshm_lease *lease, const char *error, double timeout_s);
/* Has its groups handed out again, with no failure counted against them. */
rlshm_result rlshm_lease_give_back(rlshm_lease *lease, double timeout_s);
/* Unless it was finished, its groups are handed out again, as after a failure. */
void rlshm_lease_close(rlshm_lease *lease);

/* Groups that are acknowledged after a mark are kept until it is released. A rewind hands them out again,
 * however stale, and releases later marks. */
rlshm_result rlshm_queue_mark(rlshm_queue *queue, int64_t *mark, double timeout_s);
rlshm_result rlshm_queue_rewind(rlshm_queue *queue, int64_t mark, double timeout_s);
rlshm_result rlshm_queue_release(rlshm_queue *queue, int64_t mark, double timeout_s);

/* While it has ended, puts are refused and takers do not wait. */
rlshm_result rlshm_queue_set_ended(rlshm_queue *queue, bool ended, double timeout_s);

/* Groups that were set aside are kept until they are put back or discarded. */
rlshm_result rlshm_queue_aside(rlshm_queue *queue, rlshm_names *groups, double timeout_s);
rlshm_result rlshm_queue_requeue(rlshm_queue *queue, const char *group, double timeout_s);
rlshm_result rlshm_queue_discard(rlshm_queue *queue, const char *group, double timeout_s);

typedef struct {
    uint64_t group_size;
    uint64_t incomplete, ready, leased, retained, aside;                  /* groups now */
    uint64_t puts, duplicates;                                            /* samples ever */
    uint64_t acknowledged, redelivered, replayed, stale, failed, expired; /* groups ever */
    uint64_t marks, closed;
} rlshm_queue_stats;

#define RLSHM_QUEUE_STATS                                                                                    \
    {                                                                                                        \
        "group_size", "incomplete", "ready", "leased", "retained", "aside", "puts", "duplicates",            \
            "acknowledged", "redelivered", "replayed", "stale", "failed", "expired", "marks", "closed"       \
    }

rlshm_result rlshm_queue_read_stats(rlshm_queue *queue, rlshm_queue_stats *stats, double timeout_s);

/* ---- Handles ---- */

/* The job, and at most one resource in it. Close each member that is not NULL. */
typedef struct {
    rlshm_job *job;
    rlshm_table *table;
    rlshm_weights *weights;
    rlshm_shared *shared;
    rlshm_queue *queue;
} rlshm_opened;

/* Opens what "rlshm:<socket>#<job>" or "rlshm:<socket>#<job>/<name>" names. It creates nothing, and
 * shares an attachment that this process already has. */
rlshm_result rlshm_open(const char *handle, bool read_only, rlshm_opened *opened, double timeout_s);

#ifdef __cplusplus
}
#endif
#endif
