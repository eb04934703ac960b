add_client_code(entry_points attach.c launch.c open.c)
