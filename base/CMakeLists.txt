add_client_code(base checksum.c error.c lock.c options.c pool.c text.c wait.c)
