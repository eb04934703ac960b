add_client_code(collective arrays.c gather.c group.c mismatch.c nccl.c)
add_server_code(collective_server server/kind.c)
