tutti_test(agreement SOURCES agreement_test.cpp simulator.cpp LIBRARIES tutti_agreement tutti_test_support)

tutti_test(survival
  SOURCES kills_test.cpp loss_test.cpp rejoin_test.cpp shrink_test.cpp split_test.cpp
  LIBRARIES tutti_test_support)
target_compile_options(survival_test PRIVATE -O0)
