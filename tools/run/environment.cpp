// The variables that travel to the ranks. No message here shows a value, which may be a secret.
#include "tools/run/environment.hpp"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>

#include "tools/run/text.hpp"

namespace tutti::run {
namespace {

// tutti-run sets these, and -x may not.
constexpr std::array own_variables{"TUTTI_RANK",       "TUTTI_SIZE", "TUTTI_ADDRESS",
                                   "TUTTI_SECRET",     "RANK",       "LOCAL_RANK",
                                   "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK"};
// tutti-run sets these too, or they would lead a rank to another job. -x NAME still passes them.
constexpr std::array job_variables{
    "TUTTI_TICKET", "TUTTI_REJOIN",     "TUTTIRUN_*",      "MASTER_ADDR", "MASTER_PORT",
    "WORLD_SIZE",   "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "ROLE_NAME",   "TORCHELASTIC_*"};
constexpr std::array setting_variables{"TUTTI_*", "OMP_NUM_THREADS"};
constexpr std::array host_variables{
    "HOST",       "HOSTNAME",        "DISPLAY", "SSH_*", "XDG_RUNTIME_DIR",
    "KRB5CCNAME", "SLURMD_NODENAME", "PWD",     "_"};
constexpr std::array share_variables{"*_VISIBLE_DEVICES", "TMPDIR"};

bool matches(const std::string& name, std::span<const char* const> patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

std::string name_of(const std::string& text) { return text.substr(0, text.find('=')); }

std::vector<std::string> assignments() {
  std::vector<std::string> all;
  for (char** entry = environ; *entry != nullptr; ++entry) all.emplace_back(*entry);
  return all;
}

bool is_of_outer_job(const std::string& name) {
  // A user may name a contacts file too, but that of an outer tutti-run lies in its agent.
  return matches(name, own_variables) || matches(name, job_variables) ||
         (name == "TUTTI_CONTACTS" && variable("TUTTI_CONTACTS").starts_with("/proc/"));
}

bool is_forwarded(const std::string& name, Forwarding forwarding) {
  if (forwarding == Forwarding::settings) return matches(name, setting_variables);
  if (forwarding == Forwarding::allocation && matches(name, share_variables)) return false;
  return !name.empty() && !matches(name, host_variables);
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void leave_outer_job() {
  for (const std::string& text : assignments()) {
    if (is_of_outer_job(name_of(text))) unsetenv(name_of(text).c_str());
  }
}

std::vector<std::string> gather_variables(Forwarding forwarding,
                                          const std::vector<std::string>& asked) {
  std::vector<std::string> variables;
  const auto add_those = [&](const auto& is_wanted) {
    for (const std::string& text : assignments()) {
      if (!is_of_outer_job(name_of(text)) && is_wanted(name_of(text))) variables.push_back(text);
    }
  };
  add_those([&](const std::string& name) { return is_forwarded(name, forwarding); });
  for (const std::string& text : asked) {
    const std::string name = name_of(text);
    if (name.empty()) refuse("-x needs NAME or NAME=VALUE");
    if (matches(name, own_variables)) refuse("-x: tutti-run itself sets {}", name);
    if (name != text) {
      variables.push_back(text);
    } else if (name.ends_with('*')) {
      add_those([&](const std::string& other) { return matches(other, std::array{name.c_str()}); });
    } else if (const char* value = std::getenv(name.c_str())) {
      variables.push_back(fmt::format("{}={}", name, value));
    } else {
      warn(fmt::format("-x: {} is not set, so it is not passed on", name));
    }
  }
  return variables;
}

}  // namespace tutti::run
