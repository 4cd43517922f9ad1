// The GPU's end of a send or a receive. The transfer's own block is host memory, which is used only
// if the data cannot stream from one GPU straight to the other:
//
//   1. The sender offers the message, and says that it lies on a GPU.
//   2. A receiver whose stream has reached the receive answers with a *route*: a queue in its pool.
//      Any other grants the offer as usual.
//   3. If the sender still can, it says that it streams. Else it sends chunks, as for a grant.
//   4. The receiver drops the offer once it has all the data, and that ends the send.
//
// The point-to-point lane's driver calls these methods. The device end wakes that lane when an
// answer changes.
#pragma once

#include <optional>

#include "lib/control/wire.hpp"

namespace tutti {

class DeviceEnd {
 public:
  virtual ~DeviceEnd() = default;

  // For a receive.

  // Gives a route, or no bytes for a grant, or nothing if it is too early to say.
  virtual std::optional<Bytes> answer_offer() = 0;
  // Follows a route: whether the sender uses it.
  virtual void on_answer(bool streams) = 0;
  [[nodiscard]] virtual bool has_streamed() const = 0;

  // For a send.

  // Returns whether the data streams by this route. If not, or with no route, it is set aside.
  virtual bool take_route(std::span<const std::byte> route) = 0;
  // Whether the transfer's block has the data.
  [[nodiscard]] virtual bool is_set_aside() const = 0;
};

}  // namespace tutti
