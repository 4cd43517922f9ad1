#include "lib/control/transports.hpp"

#include "lib/modules/loader.hpp"
#include "lib/modules/regions.hpp"

namespace tutti {
namespace {

TransportReport survey(const std::string& transport, bool allowed, const Settings& settings) {
  TransportReport report{transport_name(transport), allowed};
  try {
    if (transport == cuda_module) return {report.name, allowed, "", load_cuda().survey()};
    const auto list = load_transport(transport).survey;
    if (list != nullptr) report.details = list(module_context(settings.of_transports));
    make_transport(transport, settings);
  } catch (const std::exception& error) {
    report.problem = printable(error.what());
  }
  return report;
}

}  // namespace

std::unique_ptr<Transport> make_transport(std::string_view transport, const Settings& settings) {
  return load_transport(transport).make(module_context(settings.of_transports));
}

std::string problem_with(std::string_view transport, const Settings& settings, Probing probing) {
  if (transport == cuda_module) return "cuda_ipc carries only CUDA memory";
  try {
    require_hardware(transport);
    if (probing == Probing::load || !is_installed(transport)) make_transport(transport, settings);
    return {};
  } catch (const SystemFailure&) {
    throw;  // Such as a shortage of descriptors, which the next transport would meet too.
  } catch (const Failure& failure) {
    std::string problem =
        printable(fmt::format("{} is unusable: {}", transport_name(transport), failure.what()));
    failure.status() == TUTTI_UNSUPPORTED ? log(settings.verbosity, TUTTI_LOG_DEBUG, problem)
                                          : warn_once(settings.verbosity, problem);
    return problem;
  }
}

std::vector<TransportReport> survey_transports(const Settings& settings) {
  std::vector<TransportReport> reports;
  for (const std::string& name : settings.transports)
    reports.push_back(survey(name, true, settings));
  for (const std::string& name : transport_names()) {
    if (std::ranges::count(reports, name, &TransportReport::name) > 0) continue;
    reports.push_back(survey(name, false, settings));
  }
  return reports;
}

}  // namespace tutti
