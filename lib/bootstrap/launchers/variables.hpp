// The environment, as launchers write it.
#pragma once

#include <span>
#include <string>

namespace tutti {

// The value without the spaces round it. Empty if the variable is not set.
std::string variable(const char* name);
int whole_variable(const char* name, int least, int most);
// For a mere hint: 0 unless the variable is a positive number.
int count_variable(const char* name);

// How many processes were started with these variables as they are now, counting this one, its
// parent, and so on until one was not. The fewer, the nearer is the launcher that set them.
int ancestors_with(std::span<const char* const> names);

}  // namespace tutti
