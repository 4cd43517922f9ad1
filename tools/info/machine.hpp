// What this machine offers a rank that is started as this process was.
#pragma once

#include "lib/settings/settings.hpp"

namespace tutti::info {

void print_topology();
void print_transports(const Settings& settings);
void print_settings(const Settings& settings);
// The table of docs/reference/settings.md.
void print_settings_reference();

}  // namespace tutti::info
