# `run` builds these with libFuzzer. Any other build only lists them, for the linter.
#
# Instrumented code is slow to compile, so they get only the files that the parsers run through.
# A call beyond those ends the fuzzer with a jump to address 0: add the file that it needs.
add_library(tutti_fuzzed STATIC EXCLUDE_FROM_ALL entry.cpp)
target_link_libraries(tutti_fuzzed PUBLIC tutti_internal PkgConfig::sodium)
set_target_properties(tutti_fuzzed PROPERTIES UNITY_BUILD OFF)  # Its files are of several targets.
target_compile_options(tutti_fuzzed PUBLIC -UNDEBUG -fPIC -ffunction-sections -fdata-sections)
target_link_options(tutti_fuzzed PUBLIC
  -fsanitize=fuzzer -no-pie LINKER:--gc-sections,--unresolved-symbols=ignore-all)
if(TUTTI_SANITIZE MATCHES fuzzer)
  foreach(file base/log base/thread control/channel control/history control/member control/courier
          control/reception control/roster control/service control/switchboard engine/conversation
          engine/envelope modules/loader rendezvous/host rendezvous/ticket settings/settings
          ../transports/descriptor ../transports/socket ../transports/tcp/tcp)
    target_sources(tutti_fuzzed PRIVATE ${PROJECT_SOURCE_DIR}/lib/${file}.cpp)
  endforeach()
  set_source_files_properties(${PROJECT_SOURCE_DIR}/lib/modules/loader.cpp
    PROPERTIES COMPILE_DEFINITIONS TUTTI_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
  target_precompile_headers(tutti_fuzzed PRIVATE <fmt/format.h> <lib/control/member.hpp>)
endif()

add_custom_target(fuzzers)
foreach(parser control envelopes frames handshake roster tcp ticket)
  add_executable(${parser}_fuzzer EXCLUDE_FROM_ALL ${parser}.cpp)
  target_link_libraries(${parser}_fuzzer PRIVATE tutti_fuzzed)
  set_target_properties(${parser}_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzzers)
  add_dependencies(fuzzers ${parser}_fuzzer)
  if(TUTTI_SANITIZE MATCHES fuzzer)
    target_precompile_headers(${parser}_fuzzer REUSE_FROM tutti_fuzzed)
  endif()
endforeach()
