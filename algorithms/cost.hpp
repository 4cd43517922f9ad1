// The constants of the cost model, in seconds and in bytes per second.
#pragma once

#include <array>
#include <string_view>

namespace tutti {

struct LinkCosts {
  double latency;  // From the end of a send until the message can be received.
  double send;     // The CPU time for a message at the sender; `receive` is that at the receiver.
  double receive;
  double bandwidth;  // What a rank can send while it receives as much.
};

struct Costs {
  // Shared memory between ranks that have a cache, a NUMA node, or only the host in common.
  LinkCosts cache{0.08e-6, 0.03e-6, 0.03e-6, 14e9};
  LinkCosts numa = cache;
  LinkCosts host = cache;
  // TCP within a host.
  LinkCosts loopback{1e-6, 3e-6, 1.5e-6, 5e9};
  // Between hosts. The ranks of a host share this bandwidth, and each is held to loopback's too.
  LinkCosts network{15e-6, 3e-6, 1.5e-6, 1.25e9};

  double copy = 20e9;
  // Counts only what a sum costs beyond the reading of the messages that go into it.
  double reduce = 160e9;
  // How long each round waits on an oversubscribed core, for each rank on that core.
  double turn = 1.5e-6;
};

// For ranks that are GPUs. A Site's host is then a group of ranks that map each other's memory, and
// all else goes through the proxy. These are round figures for NVLink, and are not measured.
inline Costs costs_for_gpus(const Costs& host, bool spans_hosts) {
  constexpr double proxy_latency = 8e-6;
  Costs costs{.loopback = {2e-6, 0.1e-6, 0.1e-6, 150e9},
              .network = spans_hosts ? host.network : host.host,
              .copy = 1e12,
              .reduce = 2e12};
  costs.network.latency += proxy_latency;
  return costs;
}

struct CostField {
  std::string_view name;
  double* value;
};

// Every constant by name, for a tuning file.
inline auto fields_of(Costs& costs) {
  return std::to_array<CostField>({
      {"cache.latency", &costs.cache.latency},
      {"cache.send", &costs.cache.send},
      {"cache.receive", &costs.cache.receive},
      {"cache.bandwidth", &costs.cache.bandwidth},
      {"numa.latency", &costs.numa.latency},
      {"numa.send", &costs.numa.send},
      {"numa.receive", &costs.numa.receive},
      {"numa.bandwidth", &costs.numa.bandwidth},
      {"host.latency", &costs.host.latency},
      {"host.send", &costs.host.send},
      {"host.receive", &costs.host.receive},
      {"host.bandwidth", &costs.host.bandwidth},
      {"loopback.latency", &costs.loopback.latency},
      {"loopback.send", &costs.loopback.send},
      {"loopback.receive", &costs.loopback.receive},
      {"loopback.bandwidth", &costs.loopback.bandwidth},
      {"network.latency", &costs.network.latency},
      {"network.send", &costs.network.send},
      {"network.receive", &costs.network.receive},
      {"network.bandwidth", &costs.network.bandwidth},
      {"copy", &costs.copy},
      {"reduce", &costs.reduce},
      {"turn", &costs.turn},
  });
}

}  // namespace tutti
