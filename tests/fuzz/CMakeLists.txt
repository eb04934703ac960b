# Any build compiles the targets, so that they are linted and do not rot. Only one with libFuzzer links them.
add_library(fuzz_harness OBJECT harness.c scenarios.c)

foreach(name handle tree manifest journal requests packed)
  add_library(fuzz_${name}_entry OBJECT ${name}.c)
  if(NOT RLSHM_SANITIZE MATCHES fuzzer)
    continue()
  endif()
  add_executable(fuzz_${name})
  target_link_libraries(fuzz_${name} PRIVATE
    fuzz_${name}_entry fuzz_harness rlshm_server -fsanitize=fuzzer)
  foreach(call checksum service_manager_claim service_manager_store_fd service_manager_store_data_fd
      gpu_allocate log_line)
    target_link_options(fuzz_${name} PRIVATE LINKER:--wrap=${call})
  endforeach()
endforeach()
if(TARGET fuzz_requests)
  target_link_options(fuzz_requests PRIVATE LINKER:--wrap=request_serve)
endif()
