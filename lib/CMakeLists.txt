# Each folder uses only those above it.
add_subdirectory(base)
add_subdirectory(reduce)
add_subdirectory(modules)
add_subdirectory(settings)
add_subdirectory(control)
add_subdirectory(rendezvous)
add_subdirectory(engine)
add_subdirectory(api)
