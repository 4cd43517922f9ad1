// Makes a transport by its name, whether it is built in or a module, and says which ones this
// process can use.
#pragma once

#include "lib/settings/settings.hpp"

namespace tutti {

// Throws if a module cannot be loaded, or if the transport finds nothing that it can use.
std::unique_ptr<Transport> make_transport(std::string_view transport, const Settings& settings);
// A module's libraries stay loaded, and may then clash with the program's own copies of them.
enum class Probing : uint8_t { load, files_only };
// Empty if the transport is usable. It warns of any problem other than the host's lack of it.
std::string problem_with(std::string_view transport, const Settings& settings, Probing probing);

struct TransportReport {
  std::string name;
  bool allowed = false;              // By the setting `transports`.
  std::string problem;               // Empty if the transport is usable.
  std::vector<std::string> details;  // Such as devices, ports and GIDs, and why one is not used.
};

// For tutti-info: the allowed transports, best first, and then all the others.
std::vector<TransportReport> survey_transports(const Settings& settings);

}  // namespace tutti
