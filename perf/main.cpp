// Compiled once for each operation, with that operation's name.
#include "perf/driver.hpp"

int main(int argc, char** argv) { return tutti::perf::run(TUTTI_PERF_OPERATION, argc, argv); }
