# `run` builds these with libFuzzer. Any other build only lists them, for the linter.
add_library(tutti_fuzz_entry STATIC EXCLUDE_FROM_ALL entry.cpp)
target_link_libraries(tutti_fuzz_entry PUBLIC tutti_membership)
target_compile_options(tutti_fuzz_entry PUBLIC -UNDEBUG -ffunction-sections)
target_link_options(tutti_fuzz_entry PUBLIC -fsanitize=fuzzer LINKER:--gc-sections)

add_custom_target(fuzzers)
foreach(parser control envelopes frames handshake pmi roster tcp ticket tls)
  add_executable(${parser}_fuzzer EXCLUDE_FROM_ALL ${parser}.cpp)
  target_link_libraries(${parser}_fuzzer PRIVATE tutti_fuzz_entry)
  set_target_properties(${parser}_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzzers)
  add_dependencies(fuzzers ${parser}_fuzzer)
endforeach()

# Instrumented code is slow to compile, so of the parts above `membership` they get only these files.
if(TUTTI_SANITIZE MATCHES fuzzer)
  set(lib ${PROJECT_SOURCE_DIR}/lib)
  target_sources(tutti_fuzz_entry PRIVATE
    ${lib}/engine/p2p/match_queue.cpp ${lib}/engine/p2p/match_queue_reset.cpp ${lib}/engine/p2p/envelope.cpp
    ${lib}/engine/p2p/match_queue_devices.cpp ${lib}/engine/work.cpp ${lib}/bootstrap/host.cpp ${lib}/bootstrap/ticket.cpp
    ${lib}/bootstrap/interface_choice.cpp ${lib}/bootstrap/resolver.cpp ${lib}/bootstrap/launchers/variables.cpp
    ${lib}/bootstrap/ancestors.cpp ${lib}/bootstrap/stores/pmi.cpp ${lib}/bootstrap/stores/store.cpp)
endif()
