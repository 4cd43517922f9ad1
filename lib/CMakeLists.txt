# Each folder uses only those above it.
add_subdirectory(base)
add_subdirectory(reduce)
add_subdirectory(modules)
add_subdirectory(settings)
add_subdirectory(topology)
add_subdirectory(agreement)
add_subdirectory(control)
add_subdirectory(rendezvous)
add_subdirectory(engine)
add_subdirectory(device)
add_subdirectory(api)

# No data passes through these, and full optimisation would double the time to build them.
foreach(part settings topology agreement control rendezvous)
  target_compile_options(tutti_${part} PRIVATE ${tutti_quick_to_compile})
endforeach()
