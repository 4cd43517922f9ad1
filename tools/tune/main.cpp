// tutti-tune: started as the ranks of a job, it measures their links and saves a tuning file.
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "lib/os/log.hpp"
#include "lib/settings/tuning.hpp"
#include "tools/tune/measure.hpp"

namespace tutti::tune {
namespace {

constexpr std::string_view usage =
    "usage: tutti-run [options] tutti-tune FILE\n"
    "Measures the job's links, and writes FILE on rank 0's host. Later jobs read it with\n"
    "TUTTI_TUNING=FILE.\n";

// A failure leaves an earlier file as it was.
void save(const std::string& path, const std::string& text) {
  const std::string draft = path + ".new";
  if (!(std::ofstream(draft) << text << std::flush))
    throw system_failure("write " + printable(draft));
  std::filesystem::rename(draft, path);
}

void tune(const std::string& path) {
  Config config;
  config.set("tuning", "");
  Communicator& job = *Communicator::join(&config);
  const bool saves = job.rank() == 0;
  const std::string text = tuning_text(measure_costs(job));
  job.destroy();
  if (!saves) return;
  save(path, text);
  fmt::print("{}", text);
}

}  // namespace
}  // namespace tutti::tune

int main(int argc, char** argv) try {
  if (argc != 2 || argv[1][0] == '-') {
    const bool asked =
        argc == 2 && (argv[1] == std::string("-h") || argv[1] == std::string("--help"));
    fmt::print(asked ? stdout : stderr, "{}", tutti::tune::usage);
    return asked ? 0 : 2;
  }
  tutti::tune::tune(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "tutti-tune: %s\n", error.what());
  return 1;
}
