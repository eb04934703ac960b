# The check comes first, because CMake reports a free-threaded Python as one whose headers are missing.
if(NOT Python_EXECUTABLE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED') or 0)"
  OUTPUT_VARIABLE is_free_threaded OUTPUT_STRIP_TRAILING_WHITESPACE)
if(is_free_threaded)
  message(FATAL_ERROR "${Python_EXECUTABLE} is a free-threaded Python. rlshm's extension uses the stable ABI "
                      "and relies on the GIL: install it with a standard build of Python 3.11 or later.")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

add_library(core MODULE binding/arrays.c binding/call.c binding/groups.c binding/jobs.c binding/leaf.c
  binding/datasets.c binding/descriptions.c binding/mirrors.c binding/module.c binding/modules.c
  binding/publishing.c binding/queues.c binding/recycler.c binding/rows.c binding/samples.c binding/store.c
  binding/cursors.c binding/tensordicts.c binding/variable.c
  binding/selections.c binding/tables.c binding/trees.c binding/values.c binding/views.c binding/weights.c)
target_link_libraries(core PRIVATE rlshm_library Python::Module Python::NumPy)
target_compile_definitions(core PRIVATE Py_LIMITED_API=0x030b0000)
target_compile_options(core PRIVATE -Wno-unused-parameter)
set(package ${CMAKE_CURRENT_BINARY_DIR}/rlshm)
set_target_properties(core PROPERTIES
  OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so C_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib")

if(SKBUILD)
  install(TARGETS core DESTINATION rlshm)
  install(TARGETS rlshm_library DESTINATION rlshm/lib)
  install(TARGETS rlshm_command DESTINATION rlshm/bin)
  install(FILES ../include/rlshm.h DESTINATION rlshm/include)
else()
  # With this directory on PYTHONPATH, the package runs from the source tree.
  file(MAKE_DIRECTORY ${package})
  file(GLOB modules CONFIGURE_DEPENDS rlshm/*.py)
  file(GLOB packages CONFIGURE_DEPENDS rlshm/*/__init__.py)
  list(TRANSFORM packages REPLACE "/__init__.py$" "")
  foreach(target IN LISTS modules packages ITEMS ${PROJECT_BINARY_DIR}/bin)
    get_filename_component(name ${target} NAME)
    file(CREATE_LINK ${target} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
