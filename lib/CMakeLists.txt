add_subdirectory(reduce)
