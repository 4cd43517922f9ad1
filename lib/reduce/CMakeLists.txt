add_library(tutti_reduce STATIC chunked.cpp reduce.cpp streaming.cpp)
target_link_libraries(tutti_reduce PUBLIC tutti_internal)

# Compiles the kernels into the namespace tutti::<name>, with the given flags.
function(tutti_vector_level name)
  add_library(tutti_reduce_${name} OBJECT kernels.cpp)
  target_link_libraries(tutti_reduce_${name} PRIVATE tutti_internal)
  target_compile_definitions(tutti_reduce_${name} PRIVATE TUTTI_LEVEL=${name})
  target_compile_options(tutti_reduce_${name} PRIVATE ${ARGN})
  target_sources(tutti_reduce PRIVATE $<TARGET_OBJECTS:tutti_reduce_${name}>)
endfunction()

if(TUTTI_SANITIZE)
  # The levels share their source, and instrumented copies of unrolled loops are slow to compile.
  tutti_vector_level(baseline -O1 -fno-sanitize=null,alignment,object-size,pointer-overflow
                     -fno-sanitize-address-use-after-scope)
else()
  # Optimised in every build type: a function from outside a level's namespace must be inlined, or
  # else the linker could hand this copy of it to a CPU that lacks the instructions.
  tutti_vector_level(baseline -O2)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    tutti_vector_level(avx2 -O2 -mavx2 -mf16c)
    tutti_vector_level(avx512 -O2 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
    set_source_files_properties(reduce.cpp PROPERTIES COMPILE_DEFINITIONS TUTTI_AVX_LEVELS)
  endif()
endif()
