# Fails unless LIBRARY, named by its SONAME, exports exactly the symbols on its list in symbols/.
# NM is the nm program. With UPDATE, new symbols are added to the list. None is ever taken off it,
# since programs that were linked earlier may use it.
cmake_path(GET LIBRARY FILENAME soname)
set(list_file ${CMAKE_CURRENT_LIST_DIR}/symbols/${soname}.txt)
file(STRINGS ${list_file} listed)

execute_process(COMMAND ${NM} --dynamic --defined-only --format=just-symbols ${LIBRARY}
                OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${output}")

set(lost ${listed})
list(REMOVE_ITEM lost ${exported})
set(added ${exported})
list(REMOVE_ITEM added ${listed})

if(lost)
  message(FATAL_ERROR "${soname} has lost ${lost}, which breaks programs that were linked with it")
elseif(UPDATE)
  list(SORT exported)
  list(JOIN exported "\n" text)
  file(WRITE ${list_file} "${text}\n")
elseif(added)
  message(FATAL_ERROR "${soname} newly exports ${added}. To keep that for good, run\n"
                      "  cmake --build build --target update-symbols\nand commit ${list_file}")
endif()
