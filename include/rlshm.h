/* rlshm: shared-memory replay tables, weights and rollouts for reinforcement learning.
 *
 * These rules hold for every call:
 *
 * - A call that can fail returns an rlshm_result. After a failure, rlshm_last_error() says what was
 *   wrong and what to do, and output arguments hold nothing of use.
 * - A `timeout_s` is in seconds. RLSHM_FOREVER means no limit; zero or less means do not wait.
 * - Every object may be used from any thread, and from a forked child, which attaches afresh on first
 *   use. Close an object only when no call on it is running. Objects may be closed in any order.
 * - Calls wait out a supervisor restart. They give RLSHM_E_GONE if no supervisor is back within 30 seconds
 *   or the call's timeout.
 * - A change that the supervisor makes is made once, and a call that fails has made none. So once a change
 *   has begun, its call waits for the outcome, past its timeout if need be.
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

/* The release that this header belongs to. */
#define RLSHM_VERSION "0.2.0"
/* A timeout or a duration with no limit. */
#define RLSHM_FOREVER HUGE_VAL

/* Limits on names, arrays and trees. */
#define RLSHM_MAX_NAME 200              /* bytes in the name of a job, or of a resource in it */
#define RLSHM_MAX_KEY 1024              /* bytes in a key of the store, or in the name of a rollout group */
#define RLSHM_MAX_DIMS 12               /* axes of an array, the leading axes of a batch included */
#define RLSHM_MAX_DEPTH 32              /* nesting of a tree */
#define RLSHM_MAX_NODES (1 << 20)       /* containers and leaves in a tree */
#define RLSHM_MAX_FIELDS 256            /* arrays in a row */
#define RLSHM_MAX_VALUE_BYTES (1 << 28) /* in one row's text, bytes, ragged array or compressed frame */
#define RLSHM_MAX_CURSORS 32            /* of a table */
#define RLSHM_MAX_STREAMS 7000          /* that a cursor follows */
#define RLSHM_MAX_MIXED 64              /* tables in a mix */
#define RLSHM_MAX_KEPT 32               /* names under which one set of weights keeps versions */
#define RLSHM_MAX_BATCH 65536           /* objects or samples that one call puts */

/* Makes a struct of options, and sets its `struct_bytes` to the struct's size:
 *
 *     rlshm_table_open(job, "replay", &RLSHM_OPTIONS(rlshm_table_options, .capacity = 1000), &table, 10);
 *
 * A later release adds members only after `struct_bytes`, and reads no more than that many bytes, so a
 * compiled program keeps working. A `struct_bytes` of 0 means that the struct ends with that member. An older
 * library gives RLSHM_E_SCHEMA for a member that it does not know, unless the member is zero. */
#define RLSHM_OPTIONS(type, ...) ((type){__VA_ARGS__, .struct_bytes = sizeof(type)})

/* ---- Results and hooks ---- */

/* The outcome of a call. */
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

/* Returns the message of this thread's latest failure. */
const char *rlshm_last_error(void);

/* Callbacks that let an interpreter or a framework take part in rlshm's waits, logs and allocations. They
 * apply to the whole process and run on the calling thread. Any member may be NULL. */
typedef struct {
    /* The call is about to sleep or to work for long: an interpreter can drop its lock. */
    void (*will_block)(void);
    /* Called several times a second during a wait; true ends the wait. May call into rlshm. */
    bool (*interrupted)(void);
    /* Gets a line about a call that has waited for ten seconds, or about an event such as the resuming of a
     * job. May call into rlshm. */
    void (*log)(const char *message);
    /* Returns page-aligned memory for a copy of 16 KiB or more, or NULL. release() later gets `*owner`,
     * on any thread. Memory that is used again saves the page faults, which cost more than the copy. */
    void *(*allocate)(size_t bytes, void **owner);
    void (*release)(void *owner);
} rlshm_hooks;

/* Installs the hooks. Call this function before other threads use the library. */
void rlshm_set_hooks(const rlshm_hooks *hooks);

/* What a call would have slept on. */
typedef struct {
    const void *word; /* NULL unless the call has given up in place of sleeping */
    uint32_t value;
} rlshm_wakeup;

/* For event loops. Until this is called with NULL, a call on this thread that would sleep for another process
 * fills in `*wakeup` and gives RLSHM_E_TIMEOUT instead. Make the call again after rlshm_wakeup_wait(). That
 * suits any call that changes nothing when it times out. */
void rlshm_defer_waits(rlshm_wakeup *wakeup);
/* Sleeps, on any thread, until the calls that gave this wake-up are worth making again. Returns false after
 * the timeout. A process can die before it wakes anybody, so make one of those calls about once a second
 * anyway. */
bool rlshm_wakeup_wait(rlshm_wakeup wakeup, double timeout_s);

/* Parses a size such as "8G", "8GiB", "8 gb", "1.5T" or a number of bytes. Every unit is a power of 1024. */
rlshm_result rlshm_parse_size(const char *text, uint64_t *bytes);

/* Parses a time such as "90s", "10 min", "1.5h", "2d" or a number of seconds. "never" is RLSHM_FOREVER. */
rlshm_result rlshm_parse_duration(const char *text, double *seconds);

/* The size of the buffer that rlshm_format_size() needs. */
#define RLSHM_SIZE_TEXT 24
/* Writes a size for people to read, such as "56.5 GiB". Returns `text`. */
const char *rlshm_format_size(uint64_t bytes, char text[RLSHM_SIZE_TEXT]);

/* Makes a key or other text safe to print: control characters and bytes that are not UTF-8 become `\xNN`.
 * Copies as much as fits in `size` bytes, which must be at least 1. Returns `out`. */
const char *rlshm_escape(const char *text, char *out, size_t size);

/* ---- Arrays and trees ----
 *
 * Every value that rlshm stores is a tree: nested dicts, lists and tuples, whose leaves are arrays and plain
 * values. */

/* The type of an array's elements. */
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

/* Returns the type's name, such as "float32", or NULL for a value that is not a type. */
const char *rlshm_dtype_name(rlshm_dtype dtype);
/* Returns the size of one element in bytes, or 0 for a value that is not a type. */
size_t rlshm_dtype_size(rlshm_dtype dtype);

/* The values of a `device`: host memory, or a GPU by this process's CUDA ordinal. */
#define RLSHM_HOST 0
#define RLSHM_CUDA(ordinal) ((ordinal) + 1)

/* Describes an array of any number of axes. The struct points to its data and owns nothing. */
typedef struct {
    void *data;
    rlshm_dtype dtype;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in bytes; NULL means row-major and dense */
    int device;             /* RLSHM_HOST or RLSHM_CUDA(n) */
} rlshm_array;

/* What a node of a tree is: an array, a container or a plain value. */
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

/* Refines a node's kind, mostly to keep a Python type. A reader that ignores forms still gets every value. */
typedef enum {
    RLSHM_FORM_PLAIN = 0,
    RLSHM_FORM_NAMED,       /* a namedtuple: its children have keys, and are matched by key */
    RLSHM_FORM_BATCH,       /* a dict with a batch size, in `array.ndim` and `array.shape` */
    RLSHM_FORM_SCALAR,      /* a NumPy scalar: a real, or an array with no axes */
    RLSHM_FORM_BIG_INTEGER, /* text that is an integer in hexadecimal, such as "-0x1f" */
    /* An array that views leave out, and that only a model with its key loads. Hidden arrays are the last
     * children of a dict at the root. */
    RLSHM_FORM_HIDDEN,
    RLSHM_FORM_CONVERTIBLE, /* in a model to bind: an array that takes any floating-point type */
    /* A dict that stands for a value of a program's own type. Its one key is the type's name, and its one
     * child is the value's tree. */
    RLSHM_FORM_TYPED,
    /* The same for a tensor in a packed format, such as a quantized one. No array in it is ever cast. */
    RLSHM_FORM_PACKED,
    /* In a table's schema: an array whose first extent differs from row to row, and is shown as 0. Text and
       bytes are such arrays of uint8. See rlshm_value. */
    RLSHM_FORM_TEXT,
    RLSHM_FORM_BYTES,
    RLSHM_FORM_RAGGED,
} rlshm_form;

/* One container, array or plain value in a tree. */
typedef struct {
    rlshm_kind kind;
    uint32_t children;
    const char *key; /* the node's key in a dict, or NULL if that key is the integer `index` */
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

/* A nested value, such as a row or a model's parameters. The nodes are in depth-first order: the root, then
 * each child followed by its own descendants.
 *
 *     rlshm_node row[] = {
 *         {.kind = RLSHM_DICT, .children = 2},
 *         {.key = "obs", .array = {obs, RLSHM_FLOAT32, 1, (int64_t[]){4}}},
 *         {.key = "done", .array = {&done, RLSHM_BOOL}},
 *     };
 *     rlshm_tree tree = {row, 3};
 */
typedef struct {
    const rlshm_node *nodes;
    size_t count;
} rlshm_tree;

/* Writes the path of a node, such as "next.reward", for use in a message. Returns `buffer`. */
const char *rlshm_tree_path(const rlshm_tree *tree, size_t node, char *buffer, size_t size);

/* ---- GPUs ----
 *
 * Any array may be on a GPU. CUDA is loaded when the first such array or option is met. Work on a GPU is
 * ordered after the work in the calling thread's stream, and the current device is left as it was. A call
 * returns once its work is done, except a sample, a read, a refresh and a deferred write, whose work may
 * still be in the stream. A wait for the stream's earlier work honours the timeout, but lasts at least a
 * second.
 *
 * While the thread's stream is being captured in a CUDA graph, rlshm_mirror_draw() is captured. Any other
 * call that would copy to or from that GPU gives RLSHM_E_SCHEMA, and leaves the capture intact. */

/* The most GPUs that one process can use. */
#define RLSHM_MAX_GPUS 64

/* Sets the cudaStream_t that this thread's calls use on `device`, which is an RLSHM_CUDA(n). Until then they
 * use the default stream. */
void rlshm_use_stream(int device, void *stream);
/* Counts the GPUs that this process can use. If there are none, the error says why. */
rlshm_result rlshm_gpu_count(int *count);
/* For a thread that works in the background: gives a stream that is never captured, and puts the thread in
 * CUDA's relaxed capture mode, so that its calls cannot ruin another thread's capture. Do not destroy the
 * stream. */
rlshm_result rlshm_gpu_background_stream(int device, void **stream);

/* Releases leftovers, and the pinned buffers that rlshm keeps for samples and writes.
 *
 * Releasing GPU memory waits for the whole GPU, which ruins a capture in any thread. So closing an object
 * only turns its GPU memory into a leftover. Leftovers are released by this call, by the next publish, pull,
 * bind, view or new mirror, by a wait for a version, and by closing a view or a mirror, unless the caller's
 * stream is being captured. */
rlshm_result rlshm_gpu_release(double timeout_s);
/* Returns the GPUs that have leftovers, with bit n for RLSHM_CUDA(n). A binding sets the thread's stream on
 * those before a call that may release them. */
uint64_t rlshm_gpus_with_leftovers(void);

/* ---- Supervisors ----
 *
 * The supervisor is the process that holds all jobs' memory. A NULL `socket` means $RLSHM_SOCKET or, if that
 * is not set, this user's service. */

/* A private supervisor that this process has started. */
typedef struct rlshm_supervisor rlshm_supervisor;

/* The settings of a private supervisor. Members left at zero take their defaults. */
typedef struct {
    const char *executable;                    /* default: "rlshm" on $PATH */
    const char *state_dir;                     /* default: none */
    uint64_t memory_bytes;                     /* default: as for `rlshm serve` */
    double checkpoint_every_s, unload_after_s; /* default: likewise; RLSHM_FOREVER means never */
    uint64_t gpu_memory_bytes;                 /* default: likewise */
    size_t struct_bytes;                       /* see RLSHM_OPTIONS() */
} rlshm_serve_options;

/* Starts a private supervisor, which ends at rlshm_supervisor_stop() or when this process ends. */
rlshm_result rlshm_serve(const rlshm_serve_options *options, rlshm_supervisor **supervisor);
/* Returns the path of the supervisor's socket, for the `socket` of rlshm_attach_options. It is valid until
 * rlshm_supervisor_stop(). */
const char *rlshm_supervisor_socket(const rlshm_supervisor *supervisor);
/* Stops the supervisor, waits for it to end, and frees the object. Fails if the supervisor could not take its
 * last checkpoints. In a forked child, the call only frees the object. */
rlshm_result rlshm_supervisor_stop(rlshm_supervisor *supervisor);

/* Describes the supervisor and all its jobs as a JSON object. Release the text with free(). */
rlshm_result rlshm_status(const char *socket, char **json, double timeout_s);

/* ---- Jobs ----
 *
 * A job is one training run's data: named resources such as tables, weights and queues, and a keyed store. */

/* This process's attachment to a job. */
typedef struct rlshm_job rlshm_job;
/* A tree together with its data, which stays valid until rlshm_view_close(). */
typedef struct rlshm_view rlshm_view;

/* Whether rlshm_attach() may create the job. RLSHM_NEW requires that the job does not exist, and RLSHM_OPEN
 * that it does. RLSHM_REPLACE first destroys any job of that name. */
typedef enum { RLSHM_OPEN_OR_CREATE = 0, RLSHM_NEW, RLSHM_OPEN, RLSHM_REPLACE } rlshm_mode;

/* How to attach to a job. Members left at zero take their defaults. */
typedef struct {
    const char *socket;
    rlshm_mode mode;
    bool read_only; /* never creates, and refuses every write */
    /* Delays loading the job's checkpoint until the contents are first used, so that another checkpoint can
     * be restored in place of a damaged one. */
    bool defer_load;
    bool force; /* with RLSHM_REPLACE: even if another process is attached */
    /* Stored if the job has no config. If the job has a different one, RLSHM_E_SCHEMA names what differs. */
    const rlshm_tree *config;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_attach_options;

/* Opens or creates a job. A job that is only on disk comes back from its newest checkpoint. `options` may be
 * NULL. */
rlshm_result rlshm_attach(const char *name, const rlshm_attach_options *options, rlshm_job **job,
                          double timeout_s);
/* Closes the object; the job's data stays in the supervisor. The attachment lasts until the tables, weights
 * and views that came from it are closed too. */
void rlshm_job_close(rlshm_job *job);

/* Returns the job's name. */
const char *rlshm_job_name(const rlshm_job *job);
/* Returns the text by which rlshm_open() opens this job in any process. */
const char *rlshm_job_handle(const rlshm_job *job);
/* Returns true if the job existed before this attachment. rlshm_open() may give an attachment that this
 * process has already, which may be the one that created the job. */
bool rlshm_job_resumed(const rlshm_job *job);

/* Describes this job as a JSON object. Release the text with free(). */
rlshm_result rlshm_job_status(rlshm_job *job, char **json, double timeout_s);

/* Gives a copy of the job's config, the tree that says what the run was started with. `*config` is NULL if
 * the job has none. */
rlshm_result rlshm_job_config(rlshm_job *job, rlshm_view **config, double timeout_s);
/* Replaces the job's config. */
rlshm_result rlshm_job_set_config(rlshm_job *job, const rlshm_tree *config, double timeout_s);

/* Frees the resource with this name. Gives RLSHM_E_DENIED while another process that can write has the
 * resource open. */
rlshm_result rlshm_job_remove(rlshm_job *job, const char *name, double timeout_s);
/* Frees the resource with this name, even if another process has it open. */
rlshm_result rlshm_job_force_remove(rlshm_job *job, const char *name, double timeout_s);
/* Frees the whole job, except for the checkpoints that were asked for. The next attachment finds the job
 * empty. Gives RLSHM_E_DENIED while another process that can write is attached. */
rlshm_result rlshm_job_destroy(rlshm_job *job, double timeout_s);
/* Destroys the job as rlshm_job_destroy() does, even if another process is attached. */
rlshm_result rlshm_job_force_destroy(rlshm_job *job, double timeout_s);

/* ---- Checkpoints ----
 *
 * A checkpoint is a copy of a whole job on disk. Checkpoints need a supervisor with a state directory. */

/* How to take a checkpoint. Members left at zero take their defaults. */
typedef struct {
    const char *name;    /* default: "manual-<number>". An older checkpoint of that name is replaced */
    bool full;           /* write anew all that is in memory, and read spilled files before sharing them */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_checkpoint_options;

/* Saves everything in the job as it is at one instant, and writes the checkpoint's name to `name`. The
 * checkpoint is durable on return; after a timeout it does not exist. `options` and `name` may be NULL. */
rlshm_result rlshm_job_checkpoint(rlshm_job *job, const rlshm_checkpoint_options *options,
                                  char name[RLSHM_MAX_NAME + 1], double timeout_s);
/* Starts a checkpoint, and returns once its instant has passed, while the writing goes on. Pass `*ticket` to
 * rlshm_job_checkpoint_result(). */
rlshm_result rlshm_job_checkpoint_begin(rlshm_job *job, const rlshm_checkpoint_options *options,
                                        uint64_t *ticket, double timeout_s);
/* Waits until the checkpoint with this ticket is durable, and writes its name to `name`. */
rlshm_result rlshm_job_checkpoint_result(rlshm_job *job, uint64_t ticket, char name[RLSHM_MAX_NAME + 1],
                                         double timeout_s);

/* Lists the job's checkpoints as a JSON array, oldest first. Release the text with free(). */
rlshm_result rlshm_job_checkpoints(rlshm_job *job, char **json, double timeout_s);
/* Deletes the checkpoint with this name. */
rlshm_result rlshm_job_delete_checkpoint(rlshm_job *job, const char *name, double timeout_s);
/* Replaces the job's contents with a checkpoint's. A NULL `name` means the checkpoint that the job would come
 * back from. The call is refused while another process that can write is attached. After a failure the job is
 * as it was. */
rlshm_result rlshm_job_restore(rlshm_job *job, const char *name, double timeout_s);
/* Restores from a damaged checkpoint or journal: loads all that is whole, and lists what is lost as a JSON
 * array. `name` is as for rlshm_job_restore(). Release the text with free(). */
rlshm_result rlshm_job_salvage(rlshm_job *job, const char *name, char **json, double timeout_s);

/* What rlshm_verify() found in one checkpoint or journal. The texts are printable, and stay valid until the
 * `checked` hook returns. */
typedef struct {
    const char *path, *job, *name; /* `job` and `name` are empty if they cannot be read */
    uint64_t bytes;
    const char *damage; /* what is wrong, or NULL if all is whole */
    bool is_journal;    /* if true, `name` is the name of the journal's queue */
} rlshm_verdict;

/* Callbacks through which rlshm_verify() reports. Any member may be NULL. */
typedef struct {
    void (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes); /* of one checkpoint */
    void (*checked)(void *context, const rlshm_verdict *verdict);
    void *context;
} rlshm_verify_hooks;

/* Reads and checks every checkpoint under `path`, which is a state directory, a job's directory or a
 * checkpoint's. Needs no supervisor. Gives RLSHM_E_CORRUPT if any is damaged. `hooks` may be NULL. */
rlshm_result rlshm_verify(const char *path, const rlshm_verify_hooks *hooks);

/* ---- Replay tables ----
 *
 * A table is a ring of rows, which many processes write and sample at once. A row is a tree, and its arrays
 * are the table's fields. Each row has an id, and ids count up. */

/* An open table. The rows that are written through one object form one stream of episodes. */
typedef struct rlshm_table rlshm_table;
/* Writes to a table through streams of its own, one for each environment. */
typedef struct rlshm_writer rlshm_writer;

/* Rate limits, which hold a table's samplers and writers to a ratio. A member at zero is no limit. */
typedef struct {
    uint64_t min_size;         /* samples wait for this many rows */
    double samples_per_insert; /* rows sampled for each row written beyond `min_size` */
    double tolerance;          /* how many sampled rows either side may be ahead; 0 chooses enough */
} rlshm_limits;

/* Names a field that stacks frames, so that each frame is stored once. Rows are still written and read
 * whole. */
typedef struct {
    const char *field; /* the field's path */
    int frames;        /* how many frames the field stacks; 0 means 1 */
    const char *next;  /* the path of the field that has this field's next value, or NULL */
} rlshm_frame_stack;

/* For a field that ends episodes and has several elements: whether any element must be set, or all. */
typedef enum { RLSHM_END_UNSPECIFIED, RLSHM_END_ANY, RLSHM_END_ALL } rlshm_end_rule;

/* Bits that name options of a table, for `absent` and for rlshm_table_change_limits(). */
typedef enum {
    RLSHM_MIN_SIZE = 1,
    RLSHM_SAMPLES_PER_INSERT = 2,
    RLSHM_TOLERANCE = 4,
    RLSHM_ALPHA = 8,
} rlshm_table_option;

/* How to open a table. Members left at zero take the default in a new table, and accept whatever an existing
 * table has. */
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
    const rlshm_frame_stack *frame_stacks; /* the list ends with a NULL `field` */
    int frame_axis;                        /* the axis along which frames are stacked; -1 is the last */
    rlshm_limits limits;
    /* Writes through this object bypass the rate limits: they neither wait nor count. */
    bool is_preloading;
    /* For n-step returns, where the fields' names do not say: the paths of the field that is set when an
     * episode terminates and of the one that is set at a time limit, each "" if there is none; and the paths
     * of the fields that hold next values, then NULL. */
    const char *terminated, *truncated;
    const char *const *next_fields;
    /* Needed if a field that ends episodes has several elements, which can differ. */
    rlshm_end_rule end_rule;
    unsigned absent; /* rlshm_table_option bits: options that an existing table must not have */
    /* Three lists of the paths of fields or branches, each NULL or ending with NULL: those that
     * rlshm_table_update() can change, those that are stored compressed, and arrays whose first extent
     * varies. */
    const char *const *mutable_fields, *const *compressed_fields, *const *ragged_fields;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_table_options;

/* One row's value of a variable field: one that is ragged, or that `like` has as text or bytes. In place of
 * such a field's array, every call that writes or reads rows takes these structs, as int64 with a last axis
 * of 2. A value that was read stays valid until its thread calls rlshm_values_release(). */
typedef struct {
    const void *data; /* dense, and on the host */
    int64_t length;   /* the first extent; of text, in bytes */
} rlshm_value;

/* True if a node of a table's schema is a variable field. */
#define RLSHM_IS_VARIABLE(node) ((node)->form >= RLSHM_FORM_TEXT && (node)->form <= RLSHM_FORM_RAGGED)

/* Frees all the values of variable fields that this thread has read. */
void rlshm_values_release(void);

/* True if a table of such rows finds the ends of episodes without `episode_end`, because a field has a name
 * such as "done", "terminals" or "is_last". */
bool rlshm_row_has_end_field(const rlshm_tree *row);

/* Creates or opens a table. With no capacity, waits for another process to create it. `options` may be
 * NULL. */
rlshm_result rlshm_table_open(rlshm_job *job, const char *name, const rlshm_table_options *options,
                              rlshm_table **table, double timeout_s);
/* Closes the object. The table's rows stay in the job. */
void rlshm_table_close(rlshm_table *table);

/* Returns the table's name. */
const char *rlshm_table_name(const rlshm_table *table);
/* Returns the text by which rlshm_open() opens this table in any process. */
const char *rlshm_table_handle(const rlshm_table *table);
/* Returns the most rows that the table holds. */
uint64_t rlshm_table_capacity(const rlshm_table *table);
/* Returns the exponent of the priorities, or a negative number if the table is not prioritized. */
double rlshm_table_alpha(const rlshm_table *table);

/* Changes the table's capacity, for all its clients. The newest rows stay, with their ids. Writers wait while
 * the rows are copied, and the old and the new memory must fit together. A table with `memory_bytes` stays
 * within that, and starts or stops spilling as the capacity requires. Its mirrors must be made anew. */
rlshm_result rlshm_table_resize(rlshm_table *table, uint64_t capacity, double timeout_s);

/* Changes mutable fields of the rows with these ids, and skips rows that are gone. `values` has some of those
 * fields under their own paths, each with the axes of `ids` in front. A reader sees all of a row's change, or
 * none. `updated`, if not NULL, gets the number of ids that had a row. */
rlshm_result rlshm_table_update(rlshm_table *table, const rlshm_array *ids, const rlshm_tree *values,
                                int64_t *updated, double timeout_s);

/* Gives the options that the table has now, without `like`. An option that was never given is zero. Release
 * `*options`, and with it all that it points to, with free(). */
rlshm_result rlshm_table_stored_options(rlshm_table *table, rlshm_table_options **options, double timeout_s);

/* Reads the table's current rate limits. */
rlshm_result rlshm_table_limits(rlshm_table *table, rlshm_limits *limits, double timeout_s);
/* Replaces the table's rate limits, for all its clients. */
rlshm_result rlshm_table_set_limits(rlshm_table *table, const rlshm_limits *limits, double timeout_s);
/* Changes only the limits in `which`, a set of rlshm_table_option bits. The other limits stay as they are,
 * except that lifting `samples_per_insert` lifts `tolerance` too. */
rlshm_result rlshm_table_change_limits(rlshm_table *table, const rlshm_limits *limits, unsigned which,
                                       double timeout_s);

/* Replaces the table, for all its clients, with an empty table of the same options. */
rlshm_result rlshm_table_clear(rlshm_table *table, double timeout_s);

/* Tells whether the table's fields are fixed yet. */
rlshm_result rlshm_table_defined(rlshm_table *table, bool *defined, double timeout_s);
/* Fixes the fields of a table that has none yet, from the row `like`. If the table has fields, checks `like`
 * against them. */
rlshm_result rlshm_table_define(rlshm_table *table, const rlshm_tree *like, double timeout_s);

/* Gives one row as a tree without data, valid until the table is closed. Waits for the fields to be fixed.
 *
 * Every `fields` argument has one array for each array of this tree, in the same order. That order is the
 * order of `like` if this object was given one before it learned the fields, and else the table creator's. */
rlshm_result rlshm_table_schema(rlshm_table *table, const rlshm_tree **schema, double timeout_s);

/* Writes one row to the table object's own stream, and gives its id. `id` may be NULL. An array of another
 * type is converted where its kind allows and its values fit. A refused write stores nothing. Threads that
 * take turns within an episode need rlshm_table_writer().
 *
 * `priority` has one number. If `priority` is NULL, a row of a prioritized table gets the largest priority
 * that any of the table's rows was given, or 1.
 *
 * A write waits only for the table's rate limits, for the disk if it would overwrite an unsaved row, and
 * while the table is resized or the memory of its compressed or variable fields grows. */
rlshm_result rlshm_table_append(rlshm_table *table, const rlshm_array *fields, const rlshm_array *priority,
                                int64_t *id, double timeout_s);
/* Writes `steps` consecutive rows, as rlshm_table_append() writes one. Each array has one more, leading axis:
 * time. `priority` has one number, or one for each row. `ids` may be NULL. If a wait fails, the first rows
 * may have been stored, and `ids` has -1 for each of the others. */
rlshm_result rlshm_table_extend(rlshm_table *table, const rlshm_array *fields, int64_t steps,
                                const rlshm_array *priority, int64_t *ids, double timeout_s);
/* Ends the episode of the table object's own stream, for a reset that no field shows. */
rlshm_result rlshm_table_end_episode(rlshm_table *table, double timeout_s);

/* As `envs`, asks for one stream that any thread may write, whose arrays have no axis for environments. */
#define RLSHM_PLAIN_ROWS 0

/* Makes a writer with one stream for each of `envs` environments. */
rlshm_result rlshm_table_writer(rlshm_table *table, int64_t envs, rlshm_writer **writer);
/* Frees the writer. Its rows stay in the table. It first gives a deferred write 30 seconds to be stored, and
 * can only log a failure: call rlshm_writer_flush() to get the result. */
void rlshm_writer_close(rlshm_writer *writer);
/* Writes one row for each environment, as rlshm_table_append() does. Each array is [envs, ...]. `mask` is
 * NULL or has one byte for each row; a zero leaves the row out, and `ids` then has -1 there. `mask` and `ids`
 * are dense and shaped like the leading axes. */
rlshm_result rlshm_writer_append(rlshm_writer *writer, const rlshm_array *fields, const uint8_t *mask,
                                 const rlshm_array *priority, int64_t *ids, double timeout_s);
/* Writes `steps` rows for each environment, as rlshm_writer_append() writes one. Each array is [envs, steps,
 * ...]. After a failed wait, `ids` is as for rlshm_table_extend(). */
rlshm_result rlshm_writer_extend(rlshm_writer *writer, const rlshm_array *fields, int64_t steps,
                                 const uint8_t *mask, const rlshm_array *priority, int64_t *ids,
                                 double timeout_s);

/* The options of rlshm_writer_write(). Members left at zero take their defaults. */
typedef struct {
    bool has_time; /* the arrays have an axis of `steps`, as for rlshm_writer_extend() */
    int64_t steps;
    const rlshm_array *mask; /* of bools; it may be on a GPU, and on the host must be dense */
    const rlshm_array *priority;
    /* Returns as soon as the copy from the GPU is queued, and gives no ids. The writer's next write, end of
     * an episode, flush or close stores the rows, or else fails with their error and does nothing more. */
    bool defers;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_write_options;

/* Writes as rlshm_writer_append() or rlshm_writer_extend() does, with a mask on a GPU or without waiting. */
rlshm_result rlshm_writer_write(rlshm_writer *writer, const rlshm_array *fields,
                                const rlshm_write_options *options, int64_t *ids, double timeout_s);
/* Stores the rows of a deferred write. After a timeout, an interruption, a lack of space or of a supervisor,
 * the writer keeps those that are not yet stored for its next call. */
rlshm_result rlshm_writer_flush(rlshm_writer *writer, double timeout_s);
/* As `env`, means every environment of the writer. */
#define RLSHM_ALL_ENVS (-1)
/* Ends the episode of one environment, for a reset that no field shows. */
rlshm_result rlshm_writer_end_episode(rlshm_writer *writer, int64_t env, double timeout_s);

/* Draws `count` rows with replacement, uniformly or by priority, into dense arrays of the fields' own types.
 * Waits for data and for the table's rate limits. `ids` may be NULL. */
rlshm_result rlshm_table_sample(rlshm_table *table, int64_t count, const rlshm_array *fields, int64_t *ids,
                                double timeout_s);
/* Draws slices as rlshm_table_sample() draws rows. A slice is `length` consecutive rows of one episode and
 * one stream. Each array is [slices, length, ...]. */
rlshm_result rlshm_table_sample_slices(rlshm_table *table, int64_t slices, int64_t length,
                                       const rlshm_array *fields, int64_t *ids, double timeout_s);

/* One pass, in random order, over the rows that are stored at its start. Only one thread may use an epoch at
 * a time. */
typedef struct rlshm_epoch rlshm_epoch;
/* Starts an epoch, whose rows rlshm_table_draw() then takes. Waits for the table's `min_size`. */
rlshm_result rlshm_table_epoch(rlshm_table *table, rlshm_epoch **epoch, double timeout_s);
/* Returns an upper bound on the number of rows that the epoch has yet to give. */
int64_t rlshm_epoch_left(const rlshm_epoch *epoch);
/* Frees the epoch. */
void rlshm_epoch_close(rlshm_epoch *epoch);

/* A choice of the arrays in a batch: only some of a table's fields, or also fields from a later step. Make it
 * once, and pass it to any number of calls on its table object, from any thread. */
typedef struct rlshm_selection rlshm_selection;

/* A field that a batch gets from a later step of each row's episode, as a goal for hindsight replay. */
typedef struct {
    const char *name;  /* the key that is added at the top of the batch */
    const char *field; /* the path of the field or branch that is copied */
} rlshm_future_field;

/* What a selection has. */
typedef struct {
    const char *const *fields; /* the paths of the row's own fields or branches, then NULL; NULL for all */
    /* NULL, or a list that ends with a NULL `name`. For each row, one step serves the whole list. The step is
     * chosen uniformly from the row itself to the last row of its episode that is stored so far. */
    const rlshm_future_field *future;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_selection_options;

/* Makes a selection. Waits for the table's fields. Gives RLSHM_E_SCHEMA for a path that names none. */
rlshm_result rlshm_table_select(rlshm_table *table, const rlshm_selection_options *options,
                                rlshm_selection **selection, double timeout_s);
/* Returns one row of a batch as a tree without data: the chosen fields in the table's order, and then those
 * of `future`. A batch that is drawn with this selection has one array for each array of this tree. */
const rlshm_tree *rlshm_selection_schema(const rlshm_selection *selection);
/* Frees the selection. */
void rlshm_selection_close(rlshm_selection *selection);

/* What rlshm_table_draw() draws. Unlike in Python, `beta` and `gamma` have no defaults. */
typedef struct {
    int64_t count;     /* how many rows, or slices, to draw */
    int64_t slice_len; /* 0 for rows. A slice has the priority of its first row */
    bool pad;          /* a shorter episode is one slice too, filled up with zeros and ids of -1 */
    bool by_episode; /* choose an episode uniformly, and then a slice in it. Weights then undo the priorities
                      * within each episode, and the batch's largest is 1 */
    double beta;     /* the exponent of the importance weights */
    /* If not 0, the reward is summed over this many steps or to the episode's end, and the fields with next
     * values come from the last step. A row is drawn only once all its steps are written. */
    int64_t n_step;
    double gamma;
    const char *reward; /* the field's path; default: "next.reward", else "reward" or "rewards" */
    rlshm_epoch *epoch; /* take this epoch's next rows, skipping any that are gone or cannot be drawn */
    const rlshm_selection *selection; /* the batch's arrays; NULL for all the fields */
    bool cross_episodes;              /* a slice follows its stream over the ends of episodes */
    const char *fresh; /* the name of a cursor, whose ready slices come first. It implies `cross_episodes` */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_sample_options;

/* The caller's arrays that rlshm_table_draw() fills. Every pointer but `fields` may be NULL. */
typedef struct {
    const rlshm_array *fields;
    int64_t *ids;
    float *weights;   /* for each row or slice of a prioritized table: (its chance / the least) ^ -beta */
    float *discounts; /* for each row, with n_step: gamma ^ steps, or 0 after termination */
    bool *mask;       /* for each row: false for padding */
    int device;       /* where `weights`, `discounts` and `mask` are, and a mirror's `ids` */
    int64_t count;    /* set by the call: fewer than were asked for only at the end of an epoch */
} rlshm_batch;

/* Draws any kind of sample: rows or slices, with importance weights, n-step returns or padding, or the next
 * rows of an epoch. */
rlshm_result rlshm_table_draw(rlshm_table *table, const rlshm_sample_options *options, rlshm_batch *batch,
                              double timeout_s);

/* Sets the priorities of stored rows. `priorities` has one number, one for each id, or one for each index of
 * the ids' first axis. A negative or non-finite number is refused with nothing changed. Ids whose rows are
 * gone are skipped, as are ids that this object gave out just before a restore or a clear took their rows. */
rlshm_result rlshm_table_update_priorities(rlshm_table *table, const rlshm_array *ids,
                                           const rlshm_array *priorities, double timeout_s);
/* Reads the priorities of rows, to about seven digits. A row that is gone has NaN. */
rlshm_result rlshm_table_priorities(rlshm_table *table, const int64_t *ids, int64_t count, double *priorities,
                                    double timeout_s);

/* Makes this object's samples repeatable. A forked child is unseeded. */
void rlshm_table_seed(rlshm_table *table, uint64_t seed);

/* Counts the stored rows. */
rlshm_result rlshm_table_size(rlshm_table *table, int64_t *size, double timeout_s);
/* Gives the next id, which counts all rows ever written and the ids that interrupted writes left unused. */
rlshm_result rlshm_table_written(rlshm_table *table, int64_t *written, double timeout_s);
/* Lists the ids of the stored rows, oldest first. Release `*ids` with free(). */
rlshm_result rlshm_table_ids(rlshm_table *table, int64_t **ids, int64_t *count, double timeout_s);
/* The same into the caller's memory. With `ids` NULL, this sets `*count` to the room that the rows need now.
 * Otherwise `*count` comes in as that room, and goes out as the number of ids. Rows written between the two
 * calls may be left out. */
rlshm_result rlshm_table_ids_into(rlshm_table *table, int64_t *ids, int64_t *count, double timeout_s);
/* Lists the ids as rlshm_table_ids() does, and each row's episode. An episode is named by the id of its first
 * stored row. A row that threads left in an unknown order has its own id. Release both arrays with free(). */
rlshm_result rlshm_table_episodes(rlshm_table *table, int64_t **ids, int64_t **episodes, int64_t *count,
                                  double timeout_s);
/* Copies the rows with these ids into `fields`. Gives RLSHM_E_NOT_FOUND if any of the rows is not stored. */
rlshm_result rlshm_table_read(rlshm_table *table, const int64_t *ids, int64_t count,
                              const rlshm_array *fields, double timeout_s);
/* Lists the ids of the `most` newest stored rows, or else of the `most` oldest, in ascending order. The time
 * taken depends on `most`, and not on the table's size. Release `*ids` with free(). */
rlshm_result rlshm_table_end_ids(rlshm_table *table, bool newest, int64_t most, int64_t **ids, int64_t *count,
                                 double timeout_s);

/* The options of rlshm_table_read_with(). */
typedef struct {
    const rlshm_selection *selection; /* NULL for all the fields. It must have no `future` */
    bool skips_missing;               /* a row that is not stored is left out, and the later rows move up */
    size_t struct_bytes;              /* see RLSHM_OPTIONS() */
} rlshm_row_options;

/* Reads as rlshm_table_read() does, into the batch's `fields`. Sets the batch's `count`, and its `ids` unless
 * that is NULL. `options` may be NULL. */
rlshm_result rlshm_table_read_with(rlshm_table *table, const int64_t *ids, int64_t count,
                                   const rlshm_row_options *options, rlshm_batch *batch, double timeout_s);

/* ---- Cursors ----
 *
 * A cursor cuts each stream of a table into slices that do not overlap, and gives each slice out once. It has
 * a name, and the table keeps its place for all clients and in checkpoints. */

/* What rlshm_cursor_open() tells of a cursor. */
typedef struct {
    uint64_t slice_len;
    uint64_t missed; /* rows that left the table before they were taken */
} rlshm_cursor_status;

/* Finds a cursor, or makes one at the oldest row unless `slice_len` is 0. Waits for the table's fields. */
rlshm_result rlshm_cursor_open(rlshm_table *table, const char *name, uint64_t slice_len,
                               rlshm_cursor_status *status, double timeout_s);

/* What rlshm_cursor_take() takes. */
typedef struct {
    int64_t count, at_least;          /* the most slices, and how many to wait for */
    int64_t slice_len;                /* the cursor's; one that does not exist is made at id 0 */
    const rlshm_selection *selection; /* NULL for all the fields. It must have no `future` */
    size_t struct_bytes;              /* see RLSHM_OPTIONS() */
} rlshm_cursor_options;

/* Copies the oldest slices that nobody has taken into the batch's `fields` and `ids`, which have room for
 * [count, slice_len], and sets the batch's `count`. A call that fails has taken nothing. */
rlshm_result rlshm_cursor_take(rlshm_table *table, const char *name, const rlshm_cursor_options *options,
                               rlshm_batch *batch, double timeout_s);
/* Removes a cursor, if it exists. */
rlshm_result rlshm_cursor_remove(rlshm_table *table, const char *name, double timeout_s);

/* ---- Mirrors ----
 *
 * A mirror is this process's copy of a table in the memory of a GPU, from which batches are drawn at that
 * memory's speed. Each row crosses the bus once. The table stays on the host, so losing a mirror loses
 * nothing. */

/* A table's copy on a GPU. */
typedef struct rlshm_mirror rlshm_mirror;

/* How to make a mirror. */
typedef struct {
    int device; /* an RLSHM_CUDA(n) */
    /* The paths of the fields or branches to mirror, then NULL. NULL means all but the variable ones. */
    const char *const *fields;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_mirror_options;

/* Makes a mirror with room for the table's capacity, and refreshes it. Waits for the table's fields. Gives
 * RLSHM_E_NO_SPACE at once if the mirror does not fit, and RLSHM_E_SCHEMA if it would have a mutable or
 * variable field. Compressed fields are held decoded. */
rlshm_result rlshm_table_mirror(rlshm_table *table, const rlshm_mirror_options *options,
                                rlshm_mirror **mirror, double timeout_s);
/* Waits for the GPU and frees the mirror. No graph that has captured it may be launched afterwards. */
void rlshm_mirror_close(rlshm_mirror *mirror);
/* Closes a mirror from a finalizer: it calls no CUDA, and leaves a leftover (see rlshm_gpu_release()). If a
 * graph has captured the mirror, its GPU memory stays until the process ends. */
void rlshm_mirror_discard(rlshm_mirror *mirror);

/* Returns the mirrored fields as a tree without data. A batch has one array for each array of this tree. */
const rlshm_tree *rlshm_mirror_schema(const rlshm_mirror *mirror);
/* Makes a selection for rlshm_mirror_draw(), as rlshm_table_select() does. Without `fields`, the selection
 * has the mirrored ones. */
rlshm_result rlshm_mirror_select(rlshm_mirror *mirror, const rlshm_selection_options *options,
                                 rlshm_selection **selection, double timeout_s);
/* Returns how much GPU memory the mirror takes. */
uint64_t rlshm_mirror_bytes(const rlshm_mirror *mirror);

/* Queues the rows that are new since the last refresh on the thread's stream. Waits for that stream once for
 * each quarter of the table that is written, so that writers do not overwrite rows whose copy is still
 * queued. Launch a graph that samples the mirror on the stream that refreshes it. Rows that are compressed or
 * can spill are first read on the host, during the call. */
rlshm_result rlshm_mirror_refresh(rlshm_mirror *mirror, double timeout_s);
/* Refreshes the mirror, and queues a sample as rlshm_table_draw() would draw it. All of the batch is on the
 * mirror's GPU, also `ids`, which must not be NULL.
 *
 * Inside a capture the call only draws, and each launch of the graph draws other rows. Only uniform rows can
 * be captured, with or without `n_step`. A launch that finds no row gives zeros and ids of -1, and a later
 * refresh or sample then gives RLSHM_E_NOT_FOUND. */
rlshm_result rlshm_mirror_draw(rlshm_mirror *mirror, const rlshm_sample_options *options, rlshm_batch *batch,
                               double timeout_s);

/* ---- Mixes ----
 *
 * A mix draws each batch from several tables in fixed shares, such as half from online and half from offline
 * data. It exists only in this process. */

/* Several tables, or several mirrors on one GPU, and the share of each. */
typedef struct rlshm_mix rlshm_mix;

/* One source of a mix. */
typedef struct {
    rlshm_table *table;   /* the mix keeps it open */
    double share;         /* at least 0; only its ratio to the other shares counts */
    rlshm_mirror *mirror; /* in place of `table`; it must stay open as long as the mix */
} rlshm_mix_part;

/* Makes a mix whose batches have the arrays that `options` selects, or all the fields if that is NULL. Waits
 * for each table's fields. Gives RLSHM_E_SCHEMA unless the selected ones agree in path, type and shape. */
rlshm_result rlshm_mix_open(const rlshm_mix_part *parts, size_t count, const rlshm_selection_options *options,
                            rlshm_mix **mix, double timeout_s);
/* Frees the mix. */
void rlshm_mix_close(rlshm_mix *mix);
/* Returns one row as a tree without data. A batch has one array for each array of this tree. */
const rlshm_tree *rlshm_mix_schema(const rlshm_mix *mix);
/* Draws as rlshm_table_draw() or rlshm_mirror_draw() does, with no `epoch` or `selection`. The batch has each
 * part's rows or slices in turn: exactly its share, which is rounded up or down at random if it is not whole.
 * Rows of a table with no priorities have weights of 1. `sources` is NULL, or is on the host and gets the
 * index of the part for each row or slice. A call that fails counts against no table's rate limit. */
rlshm_result rlshm_mix_draw(rlshm_mix *mix, const rlshm_sample_options *options, rlshm_batch *batch,
                            int64_t *sources, double timeout_s);
/* Sets priorities as rlshm_table_update_priorities() does, each in the table that its row came from. Skips
 * the rows of tables with no priorities. `ids` is dense, of int64 and on the host, and `sources` has an entry
 * for each index of its first axis. */
rlshm_result rlshm_mix_update_priorities(rlshm_mix *mix, const int64_t *sources, const rlshm_array *ids,
                                         const rlshm_array *priorities, double timeout_s);

/* ---- Views ---- */

/* Returns the view's tree, without its hidden arrays. */
const rlshm_tree *rlshm_view_tree(const rlshm_view *view);
/* Returns the view's tree as it is stored, with its hidden arrays. */
const rlshm_tree *rlshm_view_whole_tree(const rlshm_view *view);
/* Returns the version of a view of weights, or the generation of a view of a shared tree. */
uint64_t rlshm_view_version(const rlshm_view *view);
/* Frees the view. Its tree and its arrays are no longer valid. */
void rlshm_view_close(rlshm_view *view);
/* Closes a view from a finalizer. It calls no CUDA: a view on a GPU becomes a leftover (see
 * rlshm_gpu_release()). */
void rlshm_view_discard(rlshm_view *view);

/* ---- Rank groups ----
 *
 * A rank group is a set of processes, its ranks, that synchronise and combine arrays. Every rank makes the
 * same calls in the same order, from one thread at a time. If ranks disagree on a call, a type or a shape, or
 * one rank has a bad argument, all get an error, and the group goes on. Once a rank has died, closed the
 * group or given up a wait, all get RLSHM_E_PEER_DIED until they join again; arrays may then be half done. */

/* This process's membership of a rank group. */
typedef struct rlshm_group rlshm_group;

/* Joins a rank group, without waiting for the other ranks. A negative `rank` or `world_size` is read from
 * $RANK or $WORLD_SIZE or, where there are several machines, from $LOCAL_RANK or $LOCAL_WORLD_SIZE. */
rlshm_result rlshm_group_join(rlshm_job *job, const char *name, int rank, int world_size, rlshm_group **group,
                              double timeout_s);
/* Leaves the rank group, and frees the object. */
void rlshm_group_close(rlshm_group *group);
/* Returns this process's rank, counted from 0. */
int rlshm_group_rank(const rlshm_group *group);
/* Returns the number of ranks. */
int rlshm_group_size(const rlshm_group *group);
/* Returns how many of `count` items are this rank's, if they are dealt out in turn. The rank's items are
 * numbered rank, rank + size, rank + 2 * size and so on. */
int64_t rlshm_group_shard(const rlshm_group *group, int64_t count);

/* Waits until every rank has called this function. */
rlshm_result rlshm_group_barrier(rlshm_group *group, double timeout_s);

/* How rlshm_group_all_reduce() combines the ranks' values. */
typedef enum { RLSHM_SUM, RLSHM_MEAN, RLSHM_MIN, RLSHM_MAX } rlshm_reduction;
/* Copies the arrays of rank `root` into every other rank's tree, in place. If each rank's arrays are dense
 * and on a GPU of its own, they go through NCCL. */
rlshm_result rlshm_group_broadcast(rlshm_group *group, const rlshm_tree *tree, int root, double timeout_s);
/* Combines the ranks' arrays element by element, in place. If each rank's arrays are dense and on a GPU of
 * its own, they go through NCCL. Otherwise terms are taken in rank order, so every rank gets the same bits on
 * every run. */
rlshm_result rlshm_group_all_reduce(rlshm_group *group, const rlshm_tree *tree, rlshm_reduction how,
                                    double timeout_s);

/* Sums, in place, each gradient that some rank marks in `is_present`, and marks it on every rank. The array
 * of a gradient that this rank lacks must hold zeros. */
rlshm_result rlshm_group_sum_gradients(rlshm_group *group, const rlshm_array *gradients, bool *is_present,
                                       size_t count, double timeout_s);

/* Gives every rank a copy of each rank's tree. The trees may differ in any way. `values` has room for one
 * view for each rank; close each view. */
rlshm_result rlshm_group_all_gather(rlshm_group *group, const rlshm_tree *value, rlshm_view **values,
                                    double timeout_s);
/* Gathers as rlshm_group_all_gather() does, unless some rank passes an `error`. All ranks then get
 * RLSHM_E_STAGE, with the same text. `stage` names the step of the program, for messages. */
rlshm_result rlshm_group_gather_stage(rlshm_group *group, const char *stage, const rlshm_tree *value,
                                      const char *error, rlshm_view **values, double timeout_s);

/* Returns how many synchronisation steps this rank has taken. If a call fails and the count has not changed,
 * the other ranks know nothing of that call: see rlshm_group_abstain(). */
uint64_t rlshm_group_steps(const rlshm_group *group);
/* Stands in for a call that this rank cannot make. The other ranks' call fails with RLSHM_E_SCHEMA and this
 * reason. */
rlshm_result rlshm_group_abstain(rlshm_group *group, const char *reason, double timeout_s);

/* ---- Weights ----
 *
 * Weights are numbered versions of a tree, which a trainer publishes and readers pull, bind or view. A pull,
 * a bind and a view wait for a first version, and check keys and shapes before they change anything. */

/* An open set of weights. */
typedef struct rlshm_weights rlshm_weights;

/* How to open weights. Members left at zero take their defaults. */
typedef struct {
    int device; /* a GPU to keep the versions on; can be chosen until the first version */
    /* Shares versions by cudaIpcMemHandle_t, as on a GPU that has no other way. Such versions do not outlive
     * the supervisor, and views of them are copies. */
    bool legacy_ipc;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_weights_options;

/* Creates or opens weights. A read-only attachment waits for the weights to be created, if `timeout_s` is
 * finite. `options` may be NULL. */
rlshm_result rlshm_weights_open(rlshm_job *job, const char *name, const rlshm_weights_options *options,
                                rlshm_weights **weights, double timeout_s);
/* Closes the object. The weights stay in the job. */
void rlshm_weights_close(rlshm_weights *weights);

/* Returns the name of the weights. */
const char *rlshm_weights_name(const rlshm_weights *weights);
/* Returns the text by which rlshm_open() opens these weights in any process. */
const char *rlshm_weights_handle(const rlshm_weights *weights);

/* Stores a tree as the next version: 1, 2, 3 and so on. Arrays that are the same memory are stored once.
 * Unless `dtype` is 0, floating-point arrays of 16 bits or more are cast to that type.
 *
 * If readers hold the memory that the version needs, the call waits for them until a finite timeout, and not
 * at all with RLSHM_FOREVER. It then gives RLSHM_E_NO_SPACE. */
rlshm_result rlshm_weights_publish(rlshm_weights *weights, const rlshm_tree *tree, rlshm_dtype dtype,
                                   uint64_t *version, double timeout_s);

/* Says where an array lies in a larger array. Both members have one number for each axis, or are NULL if the
 * array is whole. In a pull and in a draft, a shard with one axis may also be a range of the elements of an
 * array of any shape, in row-major order. */
typedef struct {
    const int64_t *whole_shape, *offset;
} rlshm_shard;

/* Whether a version gets a digest, the checksum that a pull can verify. */
typedef enum { RLSHM_DIGEST_ON_HOST, RLSHM_DIGEST_ALWAYS, RLSHM_DIGEST_NEVER } rlshm_digest;

/* Casts the arrays whose paths, such as "layers.0.gate.weight", match a pattern of fnmatch(3). */
typedef struct {
    const char *pattern;
    rlshm_dtype dtype; /* 0 keeps their types */
} rlshm_cast;

/* How to publish. Members left at zero take their defaults. */
typedef struct {
    rlshm_dtype dtype;         /* for the arrays that match none of `casts` */
    const rlshm_shard *shards; /* NULL, or one for each node */
    /* Every rank publishes, and each writes its shards. The lowest rank writes what several ranks have. */
    rlshm_group *group;
    uint64_t version;          /* the version's number, which must be above the newest; 0 for the next */
    rlshm_digest digest;       /* by default a version has a digest unless it is kept on a GPU */
    const rlshm_cast *casts;   /* NULL, or a list that ends with a NULL pattern. The first match counts. Each
                                  must match a key */
    const uint8_t *keeps_type; /* NULL, or a byte for each node: 1 if the array is never cast, nor compared
                                  between ranks in a stream */
    /* For ranks that each publish the same arrays with no group. If another attachment's newest version has
     * the same digest, and this attachment has not yet been given its number, that number is the result. */
    bool merges_repeats;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_publish_options;

/* Publishes as rlshm_weights_publish() does, with options such as shards or a chosen version number. */
rlshm_result rlshm_weights_publish_with(rlshm_weights *weights, const rlshm_tree *tree,
                                        const rlshm_publish_options *options, uint64_t *version,
                                        double timeout_s);

/* A version that is being written entry by entry. No reader sees it until it is committed. Only one thread
 * may use a draft at a time, and a forked child may only close it. */
typedef struct rlshm_draft rlshm_draft;

/* Begins a version with the keys, types and shapes of `like`, a dict. Its data is not read, except that of
 * hidden arrays; arrays with the same `data`, if that is not NULL, are tied. If `like` is NULL, the version
 * has the layout and the hidden arrays of the newest.
 *
 * With a rank group, every rank begins, and commits or abandons. The version then has the keys of all ranks'
 * `like`. `options` may be NULL; its `shards` give only whole shapes. */
rlshm_result rlshm_weights_begin(rlshm_weights *weights, const rlshm_tree *like,
                                 const rlshm_publish_options *options, rlshm_draft **draft, double timeout_s);
/* Copies a dict with some of the version's entries, which the caller may free on return. `shards` is NULL or
 * has one for each node, so an array may come in several blocks. The lowest rank writes a block that several
 * ranks bring. One of two tied arrays is enough. */
rlshm_result rlshm_draft_write(rlshm_draft *draft, const rlshm_tree *entries, const rlshm_shard *shards,
                               double timeout_s);
/* Makes the draft the newest version. A gap or an overlap in any array gives RLSHM_E_SCHEMA, and a buffer
 * that was lost with the supervisor RLSHM_E_GONE. Whatever the result, the draft can then only be closed. */
rlshm_result rlshm_draft_commit(rlshm_draft *draft, uint64_t *version, double timeout_s);
/* Ends a draft in place of a commit. The other ranks' commits fail with this reason. */
void rlshm_draft_abandon(rlshm_draft *draft, const char *reason, double timeout_s);
/* Frees the draft. If it was neither committed nor abandoned, other ranks get RLSHM_E_PEER_DIED. Close a
 * draft before its weights. */
void rlshm_draft_close(rlshm_draft *draft);

/* Keeps a version under a name, in memory and in checkpoints, until rlshm_weights_release(). `*version` is 0
 * for the newest or else as in rlshm_pull_options, and gets the version's number. A name that has another
 * version gives RLSHM_E_SCHEMA, unless `replaces`. */
rlshm_result rlshm_weights_keep(rlshm_weights *weights, const char *name, uint64_t *version, bool replaces,
                                double timeout_s);
/* Forgets a name, and frees its version unless something else holds that. */
rlshm_result rlshm_weights_release(rlshm_weights *weights, const char *name, double timeout_s);

/* A name under which a version is kept. */
typedef struct {
    uint64_t version;
    char name[RLSHM_MAX_NAME + 8];
} rlshm_kept;

/* Lists the kept versions. */
rlshm_result rlshm_weights_kept(rlshm_weights *weights, rlshm_kept kept[RLSHM_MAX_KEPT], size_t *count,
                                double timeout_s);
/* Publishes a copy of an earlier version as the next. That is the version kept under `name` or, if `name` is
 * NULL, the one numbered `*version`, which gets the new number. */
rlshm_result rlshm_weights_rollback(rlshm_weights *weights, const char *name, uint64_t *version,
                                    double timeout_s);

/* Gives the newest version, or 0 before the first. */
rlshm_result rlshm_weights_version(rlshm_weights *weights, uint64_t *version, double timeout_s);
/* Waits for `version` or a later version. `newest` may be NULL. */
rlshm_result rlshm_weights_wait(rlshm_weights *weights, uint64_t version, uint64_t *newest, double timeout_s);
/* Tells a reader that has version `had` whether to take the weights again. Waits for a first version.
 * `*is_new` is true if there is a later version, or if the weights were restored or made anew since this
 * object last took any. If `had` is still the newest, the reader counts as having adopted it. */
rlshm_result rlshm_weights_check(rlshm_weights *weights, uint64_t had, uint64_t *newest, bool *is_new,
                                 double timeout_s);
/* The same for ranks that pull together, all of which call it. `*is_new` is true on all if it is true on any,
 * and `*newest` is the lowest that any of them saw. */
rlshm_result rlshm_weights_check_together(rlshm_weights *weights, rlshm_group *group, uint64_t had,
                                          uint64_t *newest, bool *is_new, double timeout_s);
/* Waits until `readers` live attachments have pulled, bound or viewed `version` or a later version. A view by
 * this attachment does not count, nor does a view of a version by its publisher. */
rlshm_result rlshm_weights_wait_adopted(rlshm_weights *weights, uint64_t version, int readers,
                                        double timeout_s);

/* Copies the newest version into the arrays of `into`, casting between floating-point types. If `values` is
 * not NULL, it gets a view with the plain values of that version, and no array data. */
rlshm_result rlshm_weights_pull(rlshm_weights *weights, const rlshm_tree *into, uint64_t *version,
                                rlshm_view **values, double timeout_s);

/* How to pull, view or bind. Members left at zero take their defaults. Only a pull takes the first two. */
typedef struct {
    const rlshm_shard *shards; /* NULL, or one for each node */
    rlshm_group *group;        /* every rank pulls, and all get the same version */
    bool check;                /* verify the digest first; on a mismatch, RLSHM_E_CORRUPT and no copy */
    /* Takes this version in place of the newest, and waits for it. An older version is there only while it is
     * kept or some reader holds it; otherwise the result is RLSHM_E_NOT_FOUND. */
    uint64_t version;
    const char *kept; /* takes the version that is kept under this name */
    /* Loads only the keys that both the model and the version have. There must be at least one array. */
    bool is_partial;
    uint8_t *loaded;     /* NULL, or gets a byte for each node of the model: 1 if the version has it */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_pull_options;

/* Pulls as rlshm_weights_pull() does, with options such as shards or a check of the digest. */
rlshm_result rlshm_weights_pull_with(rlshm_weights *weights, const rlshm_tree *into,
                                     const rlshm_pull_options *options, uint64_t *version,
                                     rlshm_view **values, double timeout_s);

/* As the `device` of a view, means the device on which the version is kept. */
#define RLSHM_WHERE_KEPT (-1)
/* As the `device` of a view, asks only for the keys, types and shapes. The view holds its version for pulls
 * by number, touches no GPU, and counts as no adoption. Its arrays have no data, and their device is
 * RLSHM_HOST or, for a version on any GPU, RLSHM_WHERE_KEPT. */
#define RLSHM_LAYOUT_ONLY (-2)
/* Gives the newest version on a device, and keeps that version until the view is closed. There is no copy if
 * the version is kept on that device or, on a GPU, can be replicated there.
 *
 * On the host, a write through the view stays in this process; on a GPU it is a CUDA error. Closing a view on
 * a GPU waits for all the work that this process has queued there. */
rlshm_result rlshm_weights_view(rlshm_weights *weights, int device, rlshm_view **view, double timeout_s);
/* Views as rlshm_weights_view() does, with options such as an earlier version. */
rlshm_result rlshm_weights_view_with(rlshm_weights *weights, int device, const rlshm_pull_options *options,
                                     rlshm_view **view, double timeout_s);

/* Gives a view that is checked against `model` and has its order, so that the caller can point the model's
 * arrays at the view. Once the model has moved and the previous view is closed, call rlshm_weights_adopt().
 *
 * `copied` is NULL or has a byte for each node. A marked array is copied into, as by a pull. The unmarked
 * arrays must be on one device and have the stored type. Arrays with RLSHM_FORM_CONVERTIBLE may have another
 * type, as long as at least one array has the stored type.
 *
 * On a GPU, the addresses of the first bind stay. If `model` points at an earlier bind's view that is still
 * open, the call waits for the whole GPU and puts the new version at those addresses, so CUDA graphs follow
 * it. Both views then show the new version. An unmarked array that the caller had copied out of the view is
 * copied into. For an array that was copied into, the view has the model's own memory, or no data if that is
 * not dense. */
rlshm_result rlshm_weights_bind(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                rlshm_view **view, double timeout_s);
/* Binds as rlshm_weights_bind() does, with options. An array that the version lacks has no data in the view.
 */
rlshm_result rlshm_weights_bind_with(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                     const rlshm_pull_options *options, rlshm_view **view, double timeout_s);

/* Counts this attachment as having `version`, for rlshm_weights_wait_adopted(). A pull and a view do that by
 * themselves. */
void rlshm_weights_adopt(rlshm_weights *weights, uint64_t version);

/* ---- The keyed store ----
 *
 * Each job has a store of objects by key. An object is any tree. Objects spill to disk when memory is short,
 * and are never evicted. Getting a copy and checking for a key read shared memory, once this attachment has
 * mapped that; the other calls, rlshm_job_view() too, are round trips to the supervisor. */

/* Stores a copy of `value` under `key`, and atomically replaces any value that the key had. */
rlshm_result rlshm_job_put(rlshm_job *job, const char *key, const rlshm_tree *value, double timeout_s);
/* Stores a copy of `value` only if the key has no value yet. `*added` tells whether the value was stored. */
rlshm_result rlshm_job_add(rlshm_job *job, const char *key, const rlshm_tree *value, bool *added,
                           double timeout_s);

/* Stores `count` values, each under its key, in one step and two round trips. All of them must fit in memory
 * at once. */
rlshm_result rlshm_job_put_many(rlshm_job *job, const char *const *keys, const rlshm_tree *values,
                                size_t count, double timeout_s);
/* Gives a copy of each key's value, as rlshm_job_get() does. */
rlshm_result rlshm_job_get_many(rlshm_job *job, const char *const *keys, size_t count, rlshm_view **values,
                                double timeout_s);

/* Gives a copy of the key's value, which the caller may change. If `into` is not NULL, fills its arrays as a
 * pull does, and the view has only the plain values. Waits for the key or, with a timeout of 0, gives
 * RLSHM_E_NOT_FOUND. */
rlshm_result rlshm_job_get(rlshm_job *job, const char *key, const rlshm_tree *into, rlshm_view **value,
                           double timeout_s);
/* For event loops. Returns a copy of the key's value if that is there, is under 256 KiB and needs nothing of
 * the supervisor. Otherwise returns NULL, and rlshm_job_get() gives the value or the error. */
rlshm_view *rlshm_job_try_get(rlshm_job *job, const char *key);
/* Gives the key's value with no copy, unless the object is small or on disk. A write through the view stays
 * in this process. Waits for the key as rlshm_job_get() does. */
rlshm_result rlshm_job_view(rlshm_job *job, const char *key, rlshm_view **value, double timeout_s);

/* Tells whether the key has a value. */
rlshm_result rlshm_job_contains(rlshm_job *job, const char *key, bool *found, double timeout_s);
/* Deletes the key and its value. */
rlshm_result rlshm_job_delete(rlshm_job *job, const char *key, double timeout_s);

/* A list of `count` texts, one after another, each with its NUL. Release `text` with free(). */
typedef struct {
    char *text;
    size_t count;
} rlshm_names;

/* Lists the keys that start with `prefix`, in the order of their bytes. */
rlshm_result rlshm_job_keys(rlshm_job *job, const char *prefix, rlshm_names *keys, double timeout_s);

/* ---- Shared trees ----
 *
 * A shared tree is a set of arrays that every process writes in place, with no lock. */

/* An open shared tree. */
typedef struct rlshm_shared rlshm_shared;

/* How to open a shared tree. Members left at zero take the default in a new tree, and accept whatever an
 * existing tree has. */
typedef struct {
    const rlshm_tree *like; /* the arrays and their first values; if NULL, the tree is never created */
    int64_t count;          /* stacks this many copies, along a new first axis */
    const char *backing;    /* "memory" or "file" */
    int device;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_shared_options;

/* Creates or opens a shared tree, and waits until the tree has its first values. `options` may be NULL. */
rlshm_result rlshm_shared_open(rlshm_job *job, const char *name, const rlshm_shared_options *options,
                               rlshm_shared **shared, double timeout_s);
/* Closes the object. The shared tree stays in the job. */
void rlshm_shared_close(rlshm_shared *shared);
/* Returns the shared tree's name. */
const char *rlshm_shared_name(const rlshm_shared *shared);
/* Returns the text by which rlshm_open() opens this shared tree in any process. */
const char *rlshm_shared_handle(const rlshm_shared *shared);
/* Returns the `count` that the shared tree was made with, or 0 if the tree is not a stack. */
int64_t rlshm_shared_count(const rlshm_shared *shared);

/* Gives the tree's arrays, to be written in place. A forked child shares them too. The view's version is the
 * tree's edition. */
rlshm_result rlshm_shared_map(rlshm_shared *shared, rlshm_view **view, double timeout_s);
/* Gives the tree's edition, which changes when the name comes to mean other memory, as after a restore.
 * Map the tree again when it differs from the view's version. */
rlshm_result rlshm_shared_edition(rlshm_shared *shared, uint64_t *edition, double timeout_s);

/* ---- Rollout queues ----
 *
 * A queue hands samples to a trainer in rollout groups, such as all the answers to one prompt. A group is
 * handed out when it is whole, and again until it is acknowledged. Calls on a queue are round trips to the
 * supervisor. */

/* An open rollout queue. */
typedef struct rlshm_queue rlshm_queue;
/* The rollout groups that one call of rlshm_queue_take() has taken, until they are acknowledged or given
 * back. */
typedef struct rlshm_lease rlshm_lease;

/* What a put does if a writer that is still attached has used the same rollout group and index for other
 * content. */
typedef enum {
    RLSHM_REPEATS_REFUSE = 1, /* the default: RLSHM_E_SCHEMA */
    RLSHM_REPEATS_SKIP,       /* the put adds nothing */
    RLSHM_REPEATS_NEW,        /* the sample goes into a new group of that name */
} rlshm_repeats;

/* Bits that name options of a queue, for `absent`. */
typedef enum {
    RLSHM_MAX_LAG = 1,
    RLSHM_CAPACITY = 2,
    RLSHM_MAX_ATTEMPTS = 4,
    RLSHM_EXPIRE = 8,
} rlshm_queue_option;

/* How to open a queue. Members left at zero take the default in a new queue, and accept whatever an existing
 * queue has. */
typedef struct {
    int64_t group_size;   /* samples in a rollout group; default: 1 */
    const char *weights;  /* the name of the weights that `max_lag` refers to */
    int64_t max_lag;      /* a group is dropped once its oldest sample is more versions behind than this */
    bool durable;         /* every change that has returned survives power loss */
    int64_t capacity;     /* a new group waits while this many whole groups are unacknowledged */
    int64_t max_attempts; /* a group is set aside once this many leases of it have failed */
    double expire_s;      /* a group is set aside once it has been incomplete this long */
    rlshm_repeats repeats;
    unsigned absent;     /* rlshm_queue_option bits: options that an existing queue must not have */
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_queue_options;

/* Creates or opens a queue. `options` may be NULL; a later call can then still choose them, until the first
 * put. */
rlshm_result rlshm_queue_open(rlshm_job *job, const char *name, const rlshm_queue_options *options,
                              rlshm_queue **queue, double timeout_s);
/* Closes the object. The queue stays in the job, and open for other clients: see rlshm_queue_set_ended(). */
void rlshm_queue_close(rlshm_queue *queue);
/* Returns the queue's name. */
const char *rlshm_queue_name(const rlshm_queue *queue);
/* Returns the text by which rlshm_open() opens this queue in any process. */
const char *rlshm_queue_handle(const rlshm_queue *queue);

/* Adds a copy of `sample` at `index` in a rollout group. A NULL `group` starts a new group. `version` is that
 * of the weights that made the sample, or negative for none. `added` may be NULL.
 *
 * A repeat of a group and an index adds nothing if the content is the same or the first writer is gone, also
 * once the group is finished. For other repeats, see rlshm_repeats. */
rlshm_result rlshm_queue_put(rlshm_queue *queue, const rlshm_tree *sample, const char *group, int64_t index,
                             int64_t version, bool *added, double timeout_s);

/* The largest cost of a sample. */
#define RLSHM_MAX_COST (UINT32_MAX - 1)

/* A sample for rlshm_queue_put_many(). The first four members are as for rlshm_queue_put(). */
typedef struct {
    rlshm_tree tree;
    const char *group;
    int64_t index, version;
    int64_t cost; /* what it counts towards a taker's `max_cost`, such as its tokens; negative for none */
    bool added;   /* set by the call */
} rlshm_sample;

/* Adds several samples in one step. They wait for the queue's capacity together, and may then exceed it. */
rlshm_result rlshm_queue_put_many(rlshm_queue *queue, rlshm_sample *samples, size_t count, double timeout_s);
/* Makes an incomplete group ready with the samples that it has. Later puts to it add nothing. */
rlshm_result rlshm_queue_finish(rlshm_queue *queue, const char *group, double timeout_s);

/* Waits for `count` whole rollout groups, and leases them. A queue that has ended may give fewer. If `ranks`
 * is not NULL, every rank calls this function and rlshm_lease_finish(), and all get the same groups. */
rlshm_result rlshm_queue_take(rlshm_queue *queue, int64_t count, rlshm_group *ranks, rlshm_lease **lease,
                              double timeout_s);

/* As `at_least`, means not to wait for any group. */
#define RLSHM_EVEN_NONE (-1)

/* Which groups to take. Members left at zero take their defaults. */
typedef struct {
    int64_t count;    /* the most groups; default: all `names`, or any number with `max_cost`, or else 1 */
    int64_t at_least; /* the groups to wait for; default: 1 with `max_cost`, or else `count` */
    /* Takes groups in order while their samples' costs add up to at most this, but always the first
     * `at_least`. */
    int64_t max_cost;
    const char *const *names; /* takes only these groups, in this order; the list ends with NULL */
    rlshm_group *ranks;
    /* Each rank's lease shows only its share of the groups. Shares are balanced by cost, and by default the
     * take waits for a group for each rank. */
    bool splits;
    size_t struct_bytes; /* see RLSHM_OPTIONS() */
} rlshm_take_options;

/* Takes as rlshm_queue_take() does, with options. A named group that has been finished or set aside gives
 * RLSHM_E_NOT_FOUND, unless enough others can still come. */
rlshm_result rlshm_queue_take_with(rlshm_queue *queue, const rlshm_take_options *options, rlshm_lease **lease,
                                   double timeout_s);

/* Describes one rollout group of a lease. */
typedef struct {
    const char *name;
    int64_t size;            /* the number of samples */
    const int64_t *versions; /* for each sample, the version that it was put with */
    const int64_t *costs;    /* likewise */
    const int64_t *indexes;  /* likewise; some are missing from a group that was finished early */
} rlshm_rollouts;

/* Returns the number of rollout groups in the lease. */
int64_t rlshm_lease_count(const rlshm_lease *lease);
/* Returns the number of groups that all ranks have together, which is more if the lease is split. */
int64_t rlshm_lease_total(const rlshm_lease *lease);
/* Returns the queue's `group_size`. */
int64_t rlshm_lease_group_size(const rlshm_lease *lease);
/* Describes the lease's rollout group with this number, counted from 0. */
const rlshm_rollouts *rlshm_lease_group(const rlshm_lease *lease, int64_t group);
/* Gives a copy of one sample of one of the lease's rollout groups. */
rlshm_result rlshm_lease_sample(rlshm_lease *lease, int64_t group, int64_t index, rlshm_view **sample,
                                double timeout_s);
/* Gives all the lease's samples, group by group, with few round trips. They are copies or, with `as_views`,
 * as rlshm_job_view() gives them. */
rlshm_result rlshm_lease_samples(rlshm_lease *lease, bool as_views, rlshm_view **samples, double timeout_s);
/* Puts the lease's groups into a queue of the same job and `group_size`, and acknowledges them, in one step.
 * They keep their names, versions and costs, and are never taken for repeats of other groups. `added` is
 * NULL, or has a dict for each sample, whose entries are added to the sample's or replace them. After a
 * failure the lease is still open. A durable queue forwards only to a durable one. */
rlshm_result rlshm_lease_forward(rlshm_lease *lease, rlshm_queue *to, const rlshm_tree *added,
                                 double timeout_s);
/* Acknowledges the lease's groups or, if `error` is not NULL, has them handed out again. Gives RLSHM_E_STAGE
 * if another rank passed an error. */
rlshm_result rlshm_lease_finish(rlshm_lease *lease, const char *error, double timeout_s);
/* Has the lease's groups handed out again, with no failure counted against them. */
rlshm_result rlshm_lease_give_back(rlshm_lease *lease, double timeout_s);
/* Frees the lease. The groups of an unfinished lease are handed out again, as after a failure. */
void rlshm_lease_close(rlshm_lease *lease);

/* Marks the queue's present position, to save beside a trainer's state. Groups that are acknowledged after
 * the mark are kept until the mark is released. */
rlshm_result rlshm_queue_mark(rlshm_queue *queue, int64_t *mark, double timeout_s);
/* Hands out again the groups that were acknowledged after `mark`, however stale. Releases later marks. */
rlshm_result rlshm_queue_rewind(rlshm_queue *queue, int64_t mark, double timeout_s);
/* Releases a mark, and the groups that only this mark kept. */
rlshm_result rlshm_queue_release(rlshm_queue *queue, int64_t mark, double timeout_s);

/* Ends or reopens the queue, for all clients. While the queue has ended, puts are refused and takers do not
 * wait for new groups. */
rlshm_result rlshm_queue_set_ended(rlshm_queue *queue, bool ended, double timeout_s);

/* Lists the groups that were set aside. The queue keeps them until they are requeued or discarded. */
rlshm_result rlshm_queue_aside(rlshm_queue *queue, rlshm_names *groups, double timeout_s);
/* Puts a group that was set aside back into the queue. */
rlshm_result rlshm_queue_requeue(rlshm_queue *queue, const char *group, double timeout_s);
/* Drops a group that was set aside. */
rlshm_result rlshm_queue_discard(rlshm_queue *queue, const char *group, double timeout_s);

/* A queue's counters. */
typedef struct {
    uint64_t group_size;
    uint64_t incomplete, ready, leased, retained, aside;                  /* groups now */
    uint64_t puts, duplicates;                                            /* samples ever */
    uint64_t acknowledged, redelivered, replayed, stale, failed, expired; /* groups ever */
    uint64_t marks, closed;
} rlshm_queue_stats;

/* An initializer with the names of the members of rlshm_queue_stats, in order. */
#define RLSHM_QUEUE_STATS                                                                                    \
    {                                                                                                        \
        "group_size", "incomplete", "ready", "leased", "retained", "aside", "puts", "duplicates",            \
            "acknowledged", "redelivered", "replayed", "stale", "failed", "expired", "marks", "closed"       \
    }

/* Reads the queue's counters. */
rlshm_result rlshm_queue_read_stats(rlshm_queue *queue, rlshm_queue_stats *stats, double timeout_s);

/* ---- Handles ----
 *
 * A handle is a text that names a job or a resource, and can be passed to another process. */

/* What rlshm_open() has opened: the job, and at most one resource in it. Close each member that is not
 * NULL. */
typedef struct {
    rlshm_job *job;
    rlshm_table *table;
    rlshm_weights *weights;
    rlshm_shared *shared;
    rlshm_queue *queue;
} rlshm_opened;

/* Opens what a handle names: `rlshm:<socket>#<job>` or `rlshm:<socket>#<job>/<name>`. Creates nothing, and
 * shares an attachment that this process already has. */
rlshm_result rlshm_open(const char *handle, bool read_only, rlshm_opened *opened, double timeout_s);

#ifdef __cplusplus
}
#endif
#endif
