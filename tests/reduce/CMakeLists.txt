tutti_test(reduce
  SOURCES combine_checker.cpp reduce_test.cpp ../support/reference.cpp
  LIBRARIES tutti_reduce)
tutti_test(numbers SOURCES numbers_test.cpp LIBRARIES tutti_test_support tutti_host)

# The linker keeps any one copy of a weak function, so those compiled with wider instructions must
# all lie in their level's own namespace.
foreach(level avx2 avx512)
  if(TARGET tutti_reduce_${level})
    add_test(NAME "reduce: ${level} shares no function with other levels" COMMAND sh -c [[
      symbols=$("$0" --demangle "$1") && ! echo "$symbols" | grep ' W ' | grep -v "tutti::$2::"
    ]] ${CMAKE_NM} $<TARGET_OBJECTS:tutti_reduce_${level}> ${level})
  endif()
endforeach()
