add_client_code(tensor array.c codec.c copy.c dtype.c reduce.c tree.c)
