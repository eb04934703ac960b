# A second library and command, in which each fault_point() can kill or stop the process.
add_library(fault_points STATIC faults/points.c)
target_compile_definitions(fault_points PUBLIC RLSHM_FAULT_POINTS)
rlshm_build(faulty ${PROJECT_BINARY_DIR}/faults fault_points)
set_target_properties(faulty_library PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
target_sources(faulty_command PRIVATE faults/files.c)
foreach(call io_uring_queue_init openat mkdirat linkat renameat unlinkat fallocate pwrite fsync)
  target_link_options(faulty_command PRIVATE LINKER:--wrap=${call})
endforeach()

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
file(GLOB test_sources CONFIGURE_DEPENDS c/*.c)
add_executable(c_tests ${test_sources} ../shm/segment.c ../shm/placement.c ../shm/headroom.c)
target_link_libraries(c_tests PRIVATE rlshm_client PkgConfig::CRITERION PkgConfig::HOST m)
target_compile_definitions(c_tests PRIVATE
  COMMAND_PATH="$<TARGET_FILE:rlshm_command>" DATA_PATH="${CMAKE_CURRENT_SOURCE_DIR}/c")
add_dependencies(c_tests rlshm_command)
