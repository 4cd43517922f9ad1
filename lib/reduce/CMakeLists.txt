add_library(tutti_reduce STATIC reduce.cpp stages.cpp)
target_link_libraries(tutti_reduce PUBLIC tutti_internal)

# Compiles the kernels into the namespace tutti::<name>, with the given flags. They are optimised in
# every build type: an inline function from outside that namespace must be inlined, or else the
# linker could hand this copy of it to a processor that lacks the instructions.
function(tutti_vector_level name)
  add_library(tutti_reduce_${name} OBJECT kernels.cpp)
  target_link_libraries(tutti_reduce_${name} PRIVATE tutti_internal)
  target_compile_definitions(tutti_reduce_${name} PRIVATE TUTTI_LEVEL=${name})
  target_compile_options(tutti_reduce_${name} PRIVATE -O2 ${ARGN})
  target_sources(tutti_reduce PRIVATE $<TARGET_OBJECTS:tutti_reduce_${name}>)
endfunction()

tutti_vector_level(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  tutti_vector_level(avx2 -mavx2 -mf16c)
  tutti_vector_level(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
