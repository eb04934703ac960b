add_client_code(ipc address.c channel.c checkpoints.c connection.c digest.c hazard_table.c job.c
  object.c resource.c view.c)
