if(NOT TARGET tutti_fused)
  return()
endif()

tutti_test(fused
  SOURCES failures_test.cpp results_test.cpp sample.cpp
  LIBRARIES tutti_dnnl tutti_fused tutti_test_support)

set(header ${PROJECT_SOURCE_DIR}/include/tutti/fused.h)
add_test(NAME "fused: the header is strict C99"
  COMMAND ${CMAKE_C_COMPILER} -std=c99 -pedantic-errors -Wall -Wextra -Wstrict-prototypes -Werror
          -fsyntax-only -I${PROJECT_SOURCE_DIR}/include -x c ${header})
add_test(NAME "fused: the library exports the header's functions and nothing else"
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:tutti_fused> -DHEADER=${header}
          -P ${PROJECT_SOURCE_DIR}/tests/api/exports.cmake)
add_test(NAME "fused: the perf program checks its results"
  COMMAND tutti-run -n 2 $<TARGET_FILE:matmul_reduce_scatter_perf> 37x19x11 -d all --rounds 1 -n 2)
