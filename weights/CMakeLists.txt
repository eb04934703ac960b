add_client_code(weights bind.c blocks.c buffers.c casts.c claims.c kept.c layout.c publisher.c reader.c shards.c
  shared_tree.c stream.c weights.c)
add_server_code(weights_server server/buffers.c server/checkpoint.c server/kept.c server/kind.c server/replicas.c)
