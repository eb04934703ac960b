add_server_code(supervisor catalogue.c checkpoint.c clients.c deletion.c disk_room.c disk_task.c fd_holder.c
  gpu.c gpu_helper.c image.c jobs.c kind_registry.c listener.c loop.c memory.c move.c
  peers.c report.c requests.c resources.c
  restore.c restore_sources.c salvage.c salvaged_part.c scrub.c serve.c service_manager.c socket_watch.c state_dir.c)
