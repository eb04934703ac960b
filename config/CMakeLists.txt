add_client_code(config config.c)
add_server_code(config_server server/kind.c)
