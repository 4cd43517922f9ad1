tutti_test(conformance
  SOURCES conformance_test.cpp ends.cpp
  LIBRARIES tutti_test_support tutti_modules)
