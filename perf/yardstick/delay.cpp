// Runs the relay of delay.hpp until its standard input closes. The host with the Nth address gets
// the device farN. It prints a line once the devices exist.
#include "delay.hpp"

#include <sched.h>

#include <cstdio>
#include <thread>

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("usage: delay MILLISECONDS ADDRESS ADDRESS...");
  const std::chrono::duration<double, std::milli> delay(std::stod(argv[1]));
  yardstick::DelayRelay relay(std::chrono::duration_cast<std::chrono::nanoseconds>(delay));
  for (int host = 0; host + 2 < argc; ++host)
    relay.add_host("far" + std::to_string(host), argv[host + 2]);

  // A real network does not wait for a core that a spinning rank holds.
  const sched_param priority{1};
  if (sched_setscheduler(0, SCHED_FIFO, &priority) != 0)
    std::perror("delay: no real-time priority, so busy cores will lengthen the delay");

  const std::jthread thread([&](const std::stop_token& stop) { relay.run(stop); });
  std::puts("ready");
  std::fflush(stdout);
  while (std::getchar() != EOF) continue;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
