add_client_code(weights bind.c buffers.c publisher.c reader.c shards.c shared_tree.c weights.c)
add_server_code(weights_server server/buffers.c server/checkpoint.c server/kind.c server/replicas.c)
