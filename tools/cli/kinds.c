/* The kinds of resource that the command serves. Each is defined in its folder's server/. */
#include "tools/cli/kinds.h"

#include "supervisor/kind.h"

#define REGISTER(kind)                                                                                       \
    do {                                                                                                     \
        extern const resource_kind kind;                                                                     \
        supervisor_register_kind(&(kind));                                                                   \
    } while (0)

void register_kinds(void) {
    REGISTER(table_kind);
    REGISTER(frames_kind);
    REGISTER(weights_kind);
    REGISTER(shared_tree_kind);
    REGISTER(store_kind);
    REGISTER(queue_kind);
    REGISTER(rank_group_kind);
    REGISTER(config_kind);
}
