add_client_code(store heap/batches.c heap/cache.c heap/client.c heap/pins.c heap/spilled.c keyed/direct.c
  keyed/store.c queue/forward.c queue/lease.c queue/shares.c
  queue/queue.c queue/samples.c)
add_server_code(store_server heap/server/checkpoint.c heap/server/compaction.c heap/server/evacuation.c
  heap/server/heap.c heap/server/index.c
  heap/server/journal.c heap/server/journal_batch.c heap/server/lookup.c
  heap/server/objects.c heap/server/salvage.c heap/server/slabs.c heap/server/spill.c
  keyed/server/kind.c queue/server/group_names.c queue/server/kind.c queue/server/leases.c queue/server/puts.c
  queue/server/repeats.c queue/server/replay_journal.c queue/server/requests.c queue/server/rollout_groups.c)
