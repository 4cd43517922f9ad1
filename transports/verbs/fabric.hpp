// What the verbs links of a rank share, if they use the same group of ports.
#pragma once

#include "transports/verbs/pinning.hpp"

namespace tutti::verbs {

struct Fabric {
  Fabric(const ModuleContext& context, std::vector<Port> group)
      : settings(VerbsSettings::from(context)),
        ports(std::move(group)),
        devices(open_devices(ports)),
        pinning(devices, context, settings.pin) {}

  const VerbsSettings settings;
  const std::vector<Port> ports;
  const std::vector<std::shared_ptr<Device>> devices;  // One for each port.
  Pinning pinning;

 private:
  static std::vector<std::shared_ptr<Device>> open_devices(const std::vector<Port>& chosen) {
    std::vector<std::shared_ptr<Device>> opened;
    for (const Port& port : chosen) opened.push_back(Device::open(port.device));
    return opened;
  }
};

}  // namespace tutti::verbs
