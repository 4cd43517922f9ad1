add_executable(tutti-tune main.cpp measure.cpp)
target_link_libraries(tutti-tune PRIVATE tutti_communicator)
target_compile_options(tutti-tune PRIVATE -O1)
install(TARGETS tutti-tune)
