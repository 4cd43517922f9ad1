// Builds the network of namespaces with iproute2.
#include "tests/support/hosts.hpp"

#include <fmt/core.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <system_error>

namespace tutti::testing {
namespace {

void require(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

// Runs `action` after `move` has put this thread in another network namespace, and then moves the
// thread back. Children that `action` starts inherit the other namespace.
template <class Move, class Action>
auto in_namespace(Move move, Action action) {
  const auto restore = [](std::FILE* home) {
    if (setns(fileno(home), CLONE_NEWNET) != 0) std::abort();
    std::fclose(home);
  };
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> home(std::fopen("/proc/thread-self/ns/net", "re"),
                                                       std::fclose);
  require(home && move() == 0, "cannot change the network namespace");
  const std::unique_ptr<std::FILE, decltype(restore)> restorer(home.release());
  return action();
}

std::string hardware_address(int host, int link) {
  return fmt::format("02:00:00:00:{:02x}:{:02x}", link, host + 1);
}

std::string port_of(int host, int link) { return fmt::format("port{}-{}", host, link); }

std::string ip_batch(const std::string& lines) { return "ip -batch - <<END\n" + lines + "END\n"; }

}  // namespace

bool Hosts::available() {
  try {
    const Hosts trial(1);
    return true;
  } catch (const std::exception& error) {
    fmt::print("Skipped, because network namespaces need root and iproute2: {}\n", error.what());
    return false;
  }
}

Hosts::Hosts(int count, int links) : switch_(make_namespace()) {
  if (count > 254 || links > 2) throw std::invalid_argument("at most 254 hosts and 2 links");
  hosts_.reserve(count);
  for (int host = 0; host < count; ++host) hosts_.push_back(make_namespace());

  std::string wiring;
  for (int link = 0; link < links; ++link) {
    wiring += fmt::format("link add name bridge{} up type bridge\n", link);
    for (int host = 0; host < count; ++host) {
      wiring += fmt::format(
          "link add name {} up master bridge{} type veth peer name eth{} address {} "
          "netns /proc/{}/fd/{}\n",
          port_of(host, link), link, link, hardware_address(host, link), getpid(),
          fileno(hosts_[host].get()));
    }
  }
  run_in(switch_, ip_batch(wiring));

  for (int host = 0; host < count; ++host) {
    std::string setup = "link set dev lo up\n";
    for (int link = 0; link < links; ++link) {
      setup += fmt::format(
          "link set dev eth{0} up\naddress add {1}/24 dev eth{0}\n"
          "address add {2}/64 dev eth{0} nodad\n",
          link, ipv4(host, link), ipv6(host, link));
      // Without fixed neighbours, a cut link would soon be reported as "no route to host".
      for (int other = 0; other < count; ++other) {
        if (other == host) continue;
        for (const std::string& address : {ipv4(other, link), ipv6(other, link)}) {
          setup += fmt::format("neighbour add {} lladdr {} dev eth{}\n", address,
                               hardware_address(other, link), link);
        }
      }
    }
    run(host, ip_batch(setup));
  }

  // The kernel notes a link's carrier up to a second late, unless it is asked about that link.
  for (int host = 0; host < count; ++host) {
    for (int link = 0; link < links; ++link) {
      constexpr std::string_view await =
          "until ip link show dev {} | grep -q 'state UP'; do :; done";
      run_in(switch_, fmt::format(await, port_of(host, link)));
      run(host, fmt::format(await, fmt::format("eth{}", link)));
    }
  }
}

std::string Hosts::ipv4(int host, int link) {
  return fmt::format("{}.{}", link == 0 ? "192.0.2" : "198.51.100", host + 1);
}

std::string Hosts::ipv6(int host, int link) {
  return fmt::format("{}::{}", link == 0 ? "2001:db8" : "2001:db8:1", host + 1);
}

void Hosts::enter(int host) const {
  const std::string name = fmt::format("host{}", host);
  require(setns(fileno(hosts_.at(host).get()), CLONE_NEWNET) == 0, "setns");
  require(unshare(CLONE_NEWUTS) == 0 && sethostname(name.data(), name.size()) == 0, "sethostname");
}

std::string Hosts::run(int host, const std::string& command) const {
  return run_in(hosts_.at(host), command);
}

void Hosts::cut(int host, int link) const {
  run_in(switch_, fmt::format("ip link set dev {} nomaster", port_of(host, link)));
}

void Hosts::mend(int host, int link) const {
  run_in(switch_, fmt::format("ip link set dev {} master bridge{}", port_of(host, link), link));
}

void Hosts::limit(int host, const std::string& rate, int link) const {
  constexpr std::string_view shape =
      "tc qdisc replace dev {} root tbf rate {} burst 256kb latency 50ms";
  run(host, fmt::format(shape, fmt::format("eth{}", link), rate));
  run_in(switch_, fmt::format(shape, port_of(host, link), rate));
}

Hosts::Namespace Hosts::make_namespace() {
  return in_namespace([] { return unshare(CLONE_NEWNET); },
                      [] {
                        Namespace made(std::fopen("/proc/thread-self/ns/net", "re"), std::fclose);
                        require(bool(made), "cannot open a network namespace");
                        return made;
                      });
}

std::string Hosts::run_in(const Namespace& place, const std::string& command) {
  const std::string script = "exec 2>&1; PATH=$PATH:/usr/sbin:/sbin; " + command;
  std::FILE* shell = in_namespace([&] { return setns(fileno(place.get()), CLONE_NEWNET); },
                                  [&] { return popen(script.c_str(), "re"); });
  require(shell != nullptr, "popen");
  std::string output;
  for (int letter = 0; (letter = std::fgetc(shell)) != EOF;) output += char(letter);
  if (pclose(shell) != 0) throw std::runtime_error(command + " failed: " + output);
  return output;
}

}  // namespace tutti::testing
