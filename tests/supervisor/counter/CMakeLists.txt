# A kind of resource that only the tests have. CONTRIBUTING.md walks through it.
add_executable(counter_command server.c)
target_link_libraries(counter_command PRIVATE rlshm_tools)

target_sources(c_tests PRIVATE test.c)
target_compile_definitions(c_tests PRIVATE COUNTER_COMMAND_PATH="$<TARGET_FILE:counter_command>")
add_dependencies(c_tests counter_command)
