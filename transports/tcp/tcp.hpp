// The TCP transport: messages framed on one connection, or striped over several.
#pragma once

#include <tutti/transport.hpp>

namespace tutti {

std::unique_ptr<Transport> make_tcp_transport();

}  // namespace tutti
