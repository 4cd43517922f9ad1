// tutti-run starts the ranks of a job, here or on several hosts. This file reads its arguments.
#include <fcntl.h>
#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "tools/run/launcher.hpp"

int main(int argc, char** argv) {
  using namespace tutti::run;
  Job job;
  CLI::App app("Starts the ranks of a tutti job.", "tutti-run");
  app.positionals_at_end();
  std::string binding = "share";
  app.add_option("-n", job.size, "The number of ranks")->required()->check(CLI::Range(1, 1 << 20));
  app.add_option("--bind", binding)->check(CLI::IsMember({"share", "spread", "none"}));
  app.add_flag("--tag", job.tag);
  app.add_option("--grace", job.grace);
  app.prefix_command();
  app.positionals_at_end(false);
  CLI11_PARSE(app, argc, argv);
  job.command = app.remaining();
  job.binding = binding == "none"     ? Binding::none
                : binding == "spread" ? Binding::spread
                                      : Binding::share;
  job.hosts = {{"localhost", std::vector<int>(job.size)}};
  std::iota(job.hosts[0].ranks.begin(), job.hosts[0].ranks.end(), 0);
  return launch(job);
}
