// A unique id is a short ticket that leads to the process that made it, which need not be a rank.
// A thread there passes rank 0's own ticket on to the other ranks.
#pragma once

#include "lib/bootstrap/init.hpp"
#include "lib/bootstrap/root_address.hpp"

namespace tutti {

bool is_unique_id(std::string_view ticket);
// For a launch whose ticket is a unique id. Only the first process to claim rank 0 gets a listener.
RootAddress find_root_by_unique_id(Init& init);

}  // namespace tutti
