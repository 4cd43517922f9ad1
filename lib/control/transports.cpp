#include "lib/control/transports.hpp"

#include <algorithm>

#include "lib/os/log.hpp"
#include "lib/modules/loader.hpp"
#include "lib/modules/regions.hpp"
#include "transports/shm/shm.hpp"

namespace tutti {
namespace {

bool is_built_in(std::string_view transport) { return transport == "shm" || transport == "tcp"; }

void check_usable(std::string_view transport, const Settings& settings) {
  if (!is_built_in(transport)) make_module(transport, settings);
  if (transport == "shm" && !shm_is_usable()) {
    throw Failure(TUTTI_UNSUPPORTED, "this process may not call memfd_create");
  }
}

TransportReport survey(const std::string& transport, bool allowed, const Settings& settings) {
  TransportReport report{transport_name(transport), allowed};
  try {
    if (transport == cuda_module) {
      report.details = load_cuda().survey();
      return report;
    }
    const auto list = is_built_in(transport) ? nullptr : load_module(transport).survey;
    if (list != nullptr) report.details = list(module_context(settings.verbs));
    check_usable(transport, settings);
  } catch (const std::exception& error) {
    report.problem = printable(error.what());
  }
  return report;
}

}  // namespace

std::unique_ptr<Module> make_module(std::string_view transport, const Settings& settings) {
  return load_module(transport).make(module_context(settings.verbs));
}

std::string problem_with(std::string_view transport, const Settings& settings) {
  if (transport == cuda_module) return "cuda_ipc carries only CUDA memory";
  try {
    check_usable(transport, settings);
    return {};
  } catch (const Failure& failure) {
    const bool absent = failure.status() == TUTTI_UNSUPPORTED;
    // Such as a shortage of descriptors, which the next transport would meet too.
    if (is_built_in(transport) && !absent) throw;
    std::string problem =
        printable(fmt::format("{} is unusable: {}", transport_name(transport), failure.what()));
    if (absent) log(settings.verbosity, TUTTI_LOG_DEBUG, problem);
    if (!absent) warn_once(settings.verbosity, problem);
    return problem;
  }
}

std::vector<TransportReport> survey_transports(const Settings& settings) {
  std::vector<TransportReport> reports;
  reports.reserve(settings.transports.size());
  for (const std::string& transport : settings.transports) {
    reports.push_back(survey(transport, true, settings));
  }
  for (const std::string& name : transport_names()) {
    if (std::ranges::count(reports, name, &TransportReport::name) > 0) continue;
    reports.push_back(survey(name, false, settings));
  }
  return reports;
}

}  // namespace tutti
