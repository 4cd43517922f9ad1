tutti_test(chaos
  SOURCES call_runner.cpp chaos_test.cpp checks.cpp gpu.cpp injector.cpp journal.cpp program.cpp
          scenario.cpp supervisor.cpp
  LIBRARIES tutti_test_support)
target_compile_options(chaos_test PRIVATE -O0)
if(TARGET tutti_cuda_ipc)
  target_sources(chaos_test PRIVATE ../cuda/on_gpu.cpp)
  target_compile_definitions(chaos_test PRIVATE TUTTI_HAS_STAND_IN)
  target_link_libraries(chaos_test PRIVATE tutti_cuda_stand_in)
  add_dependencies(chaos_test tutti_cuda_ipc)
endif()
