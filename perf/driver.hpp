// The main function that all the perf programs share.
#pragma once

namespace tutti::perf {

// Returns 0; or 1 after a wrong result, a failure or too low a bandwidth; or 2 for bad flags.
int run(const char* operation, int argc, char** argv);

}  // namespace tutti::perf
