add_subdirectory(run)
add_subdirectory(info)
