tutti_test(api
  SOURCES arguments_test.cpp collectives_test.cpp lifetimes_test.cpp messages_test.cpp wrapper_test.cpp
  LIBRARIES tutti_test_support)
target_compile_definitions(api_test PRIVATE PROJECT_VERSION="${PROJECT_VERSION}")

if(NOT TUTTI_SANITIZE)
  tutti_test(resources SOURCES resources_test.cpp LIBRARIES tutti_test_support tutti_transports)
endif()

set(header ${PROJECT_SOURCE_DIR}/include/tutti/tutti.h)
add_test(NAME "api: the header is strict C99"
  COMMAND ${CMAKE_C_COMPILER} -std=c99 -pedantic-errors -Wall -Wextra -Wstrict-prototypes -Werror
          -fsyntax-only -x c ${header})
add_test(NAME "api: the library exports the header's functions and nothing else"
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:tutti> -DHEADER=${header}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
