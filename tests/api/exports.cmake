# Fails unless LIBRARY exports exactly the functions that HEADER declares. NM is the nm program.
execute_process(COMMAND ${NM} --dynamic --defined-only --format=just-symbols ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")

file(STRINGS ${HEADER} declared REGEX "^TUTTI_API ")
list(TRANSFORM declared REPLACE "^[^(]* (tutti_[a-z_]+)\\(.*" "\\1")

list(SORT exported)
list(SORT declared)
if(NOT exported STREQUAL declared)
  message(FATAL_ERROR "exported: ${exported}\ndeclared: ${declared}")
endif()
