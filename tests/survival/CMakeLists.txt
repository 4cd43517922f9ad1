tutti_test(agreement
  SOURCES agreement_test.cpp ballots_test.cpp lifelines_test.cpp simulator.cpp
  LIBRARIES tutti_membership tutti_test_support)

tutti_test(survival
  SOURCES isolation_test.cpp kills_test.cpp loss_test.cpp rejoin_test.cpp shrink_test.cpp
          unreachable_test.cpp
  LIBRARIES tutti_test_support)
target_compile_options(survival_test PRIVATE -O0)

tutti_test(restart SOURCES restart_test.cpp LIBRARIES tutti_test_program)
target_compile_options(restart_test PRIVATE -O0)
target_compile_definitions(restart_test PRIVATE SURVIVE_EXAMPLE="$<TARGET_FILE:survive>")
add_executable(freezing freezing.c)
target_link_libraries(freezing PRIVATE tutti)
add_dependencies(restart_test freezing survive)
