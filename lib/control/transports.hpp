// Which transports this process can use, and why not the others.
#pragma once

#include "lib/settings/settings.hpp"

namespace tutti {

// Throws if the module cannot be loaded, or finds nothing that it can use.
std::unique_ptr<Module> make_module(std::string_view transport, const Settings& settings);
// Empty if the transport is usable. It warns of a problem that is more than the host's lack of it.
std::string problem_with(std::string_view transport, const Settings& settings);

struct TransportReport {
  std::string name;
  bool allowed = false;              // By the setting `transports`.
  std::string problem;               // Empty if it is usable.
  std::vector<std::string> details;  // Such as devices, ports and GIDs, and why one is not used.
};

// The allowed transports, best first, and then all the others.
std::vector<TransportReport> survey_transports(const Settings& settings);

}  // namespace tutti
