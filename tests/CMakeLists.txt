# A second library and command, in which each fault_point() can kill or stop the process.
add_library(fault_points STATIC faults/points.c)
target_compile_definitions(fault_points PUBLIC RLSHM_FAULT_POINTS)
rlshm_build(faulty ${PROJECT_BINARY_DIR}/faults fault_points)
add_library(file_faults OBJECT faults/files.c)
target_link_libraries(file_faults PRIVATE fault_points PkgConfig::DISK)
target_link_libraries(faulty_command PRIVATE file_faults)
foreach(call io_uring_queue_init openat mkdirat linkat renameat unlinkat fallocate pwrite fsync)
  target_link_options(faulty_command PRIVATE LINKER:--wrap=${call})
endforeach()

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
add_executable(c_tests support/support.c base/options.c base/pool.c base/text.c tensor/copy.c tensor/tree.c shm/segment.c
  ipc/protocol.c store/rollouts.c replay/fields.c replay/priorities.c replay/priority_kernels.c library/api.c
  $<TARGET_OBJECTS:rlshm_shm_server>)
target_link_libraries(c_tests PRIVATE rlshm_client PkgConfig::CRITERION PkgConfig::HOST m)
target_compile_definitions(c_tests PRIVATE
  COMMAND_PATH="$<TARGET_FILE:rlshm_command>" DATA_PATH="${CMAKE_CURRENT_SOURCE_DIR}/shm")
add_dependencies(c_tests rlshm_command)

if(TARGET rlshm_nccl)
  add_library(fake_cuda SHARED doubles/devices.c doubles/graphs.c doubles/kernels.c doubles/memory.c
    doubles/streams.c)
  target_include_directories(fake_cuda PRIVATE ${PROJECT_BINARY_DIR}/gpu/cuda)
  # A misaligned load faults on a GPU.
  set_source_files_properties(doubles/kernels.c PROPERTIES
    COMPILE_OPTIONS "-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-fno-strict-aliasing")
  add_library(fake_nccl SHARED doubles/nccl.c doubles/nccl_ranks.c)
  target_include_directories(fake_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_link_libraries(fake_nccl PRIVATE fake_cuda)
  set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
  set_target_properties(fake_cuda fake_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/doubles)

  target_sources(c_tests PRIVATE doubles/bind.c doubles/rules.c)
  target_link_libraries(c_tests PRIVATE fake_cuda)
  target_compile_definitions(c_tests PRIVATE BUILD_PATH="${PROJECT_BINARY_DIR}")
  # An old-style run path also holds for the dlopen() of a sanitizer's runtime.
  target_link_options(c_tests PRIVATE LINKER:--disable-new-dtags,-rpath,${PROJECT_BINARY_DIR}/lib)
  add_dependencies(c_tests rlshm_cuda rlshm_nccl fake_nccl)
endif()

add_subdirectory(supervisor/counter)
add_subdirectory(fuzz)
