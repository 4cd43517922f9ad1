if(TARGET tutti_cuda_ipc)
  find_package(CUDAToolkit REQUIRED)
endif()

set(check ${CMAKE_CURRENT_SOURCE_DIR}/manual.py)
add_test(NAME "manual: every link leads to a file and a heading" COMMAND ${check} links)
add_test(NAME "manual: every C and C++ example compiles"
         COMMAND ${check} examples --cc ${CMAKE_C_COMPILER} --cxx ${CMAKE_CXX_COMPILER}
                 --cuda ${CUDAToolkit_INCLUDE_DIRS})
