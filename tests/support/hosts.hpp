// Simulated hosts: network namespaces, joined by a bridge in a namespace of its own. They never
// touch the machine's network. Only descriptors keep them alive, so they vanish with the test.
//
//   if (!Hosts::available()) return;
//   Hosts hosts(2);
//   run({.settings = {{"address", Hosts::ipv4(0) + ":29500"}},
//        .before_init = [&](Rank& me) { hosts.enter(me.rank); }}, ...);
#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <vector>

namespace tutti::testing {

class Hosts {
 public:
  // Whether this process can make hosts. If not, it prints why, and scripts/test runs the test
  // again as root or lists it as skipped.
  static bool available();

  // Each host gets loopback and eth0, and with 2 links also eth1, which is on a second bridge.
  explicit Hosts(int count, int links = 1);

  // 192.0.2.1 and 2001:db8::1 for host 0, and so on; 198.51.100.1 and 2001:db8:1::1 on link 1.
  static std::string ipv4(int host, int link = 0);
  static std::string ipv6(int host, int link = 0);

  // Moves a forked child to a host, and gives it the host name `host0`, `host1`, ...
  void enter(int host) const;
  // Runs a shell command, such as one of `ip` or `tc`, on a host. Returns its output, and throws if
  // it fails.
  std::string run(int host, const std::string& command) const;

  // While a link is cut its packets vanish: no interface goes down, and no error comes back.
  void cut(int host, int link = 0) const;
  void mend(int host, int link = 0) const;
  // Limits each direction to a rate as tc writes it, such as "1gbit".
  void limit(int host, const std::string& rate, int link = 0) const;

 private:
  using Namespace = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
  static Namespace make_namespace();
  static std::string run_in(const Namespace& place, const std::string& command);

  Namespace switch_;
  std::vector<Namespace> hosts_;
};

}  // namespace tutti::testing
