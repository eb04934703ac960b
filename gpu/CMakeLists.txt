add_client_code(gpu download.c gpu.c import.c leftovers.c pinned_pool.c range.c registration.c streams.c transfer.c
  upload.c)
add_kernels(convert.cu)
