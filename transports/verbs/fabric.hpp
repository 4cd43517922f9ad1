// What the verbs links of a rank share.
#pragma once

#include "transports/verbs/pinning.hpp"

namespace tutti::verbs {

struct Fabric {
  explicit Fabric(const ModuleContext& context)
      : settings(VerbsSettings::from(context)),
        ports(find_ports(settings)),
        devices(open_devices(ports)),
        pinning(devices, context, settings.pin) {}

  const VerbsSettings settings;
  const std::vector<Port> ports;
  const std::vector<std::shared_ptr<Device>> devices;  // One for each port.
  Pinning pinning;

 private:
  static std::vector<Port> find_ports(const VerbsSettings& wanted) {
    std::vector<Port> all = list_ports();
    choose_ports(all, wanted);
    return chosen_ports(all, wanted);
  }

  static std::vector<std::shared_ptr<Device>> open_devices(const std::vector<Port>& chosen) {
    std::vector<std::shared_ptr<Device>> opened;
    for (const Port& port : chosen) opened.push_back(Device::open(port.device));
    return opened;
  }
};

}  // namespace tutti::verbs
