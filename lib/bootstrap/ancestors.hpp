// What /proc shows of the processes that started this one. A process that /proc hides shows
// nothing.
#pragma once

#include <string>
#include <vector>

namespace tutti {

// This process, its parent, and so on. Each is the name of its folder in /proc.
std::vector<std::string> lineage();
// The leaders of this process's group and session, which an orphan has kept from its parent.
std::vector<std::string> group_leaders();

// The strings in a file such as "cmdline" or "environ".
std::vector<std::string> strings_of(const std::string& process, const char* file);
bool has_thread(const std::string& process, std::string_view name);
// The path of the first file that the process has mapped and whose name starts with `prefix`, or an
// empty string. Another user's process is not believed.
std::string find_mapped_file(const std::string& process, const std::string& prefix);

}  // namespace tutti
