# This test uses up the user's share of descriptors in flight, and tests that make links by hand do not wait for that.
set_tests_properties("links: 128 ranks of an ordinary user link each to each with 1024 descriptors"
  PROPERTIES RUN_SERIAL TRUE)
