// All of one rank's state outside the data path, for one communicator. This only puts the parts
// together; each of them knows just those declared before it.
#pragma once

#include "lib/membership/membership.hpp"

namespace tutti {

struct ControlPlane : Context {
  // The service delivers requests to the result until `close`, or until the result is dropped.
  // Only a replacement begins with a `sender`.
  static std::shared_ptr<ControlPlane> open(Service& service, Roster roster, Settings settings,
                                            const SenderInfo& sender = {});
  using Context::Context;
  // For destroy. Afterwards the service thread touches none of the parts.
  void close();

  FailureState failure{*this};
  Endpoint endpoint{*this, failure};
  std::unique_ptr<Membership> membership;  // Null unless the communicator survives.
  bool is_closed = false;
};

}  // namespace tutti
