add_library(tutti_modules STATIC loader.cpp negotiation.cpp regions.cpp)
target_link_libraries(tutti_modules PUBLIC tutti_base ${CMAKE_DL_LIBS})
target_compile_definitions(tutti_modules PRIVATE TUTTI_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
