add_client_code(gpu gpu.c import.c staging_pool.c transfer.c)
