add_client_code(shm mailbox.c mapping.c presence.c)
add_server_code(shm_server headroom.c placement.c segment.c)
