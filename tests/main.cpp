// Catch2's main function, compiled once for all the test programs.
#define CATCH_CONFIG_MAIN
#include <catch2/catch.hpp>
