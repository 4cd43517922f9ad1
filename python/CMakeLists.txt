# Built by `pip install`, through scikit-build-core.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN tutti
  core/callback_queue.cpp
  core/calls.cpp
  core/closing.cpp
  core/communicator.cpp
  core/fast_path.cpp
  core/fused.cpp
  core/layout.cpp
  core/module.cpp
  core/operations.cpp
  core/posted_op.cpp
  core/signals.cpp
  core/store.cpp
  core/streams.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_core PRIVATE tutti Python::NumPy)
target_compile_definitions(_core PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
target_compile_options(nanobind-static PRIVATE -Wno-shadow)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
install(TARGETS _core LIBRARY DESTINATION .)

# Each program that has been installed in the package gets a script of the same name on the PATH.
install(CODE "
  file(GLOB programs \"\${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_BINDIR}/*\")
  foreach(program \${programs})
    cmake_path(GET program FILENAME name)
    file(INSTALL \"${CMAKE_CURRENT_SOURCE_DIR}/program.py\" DESTINATION \"${SKBUILD_SCRIPTS_DIR}\"
         TYPE PROGRAM RENAME \${name})
  endforeach()")
