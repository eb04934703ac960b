add_client_code(disk archive.c chunk.c chunk_reader.c chunk_repair.c chunk_writer.c engine.c files.c
  journal.c manifest.c verify.c)
