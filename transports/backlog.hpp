// A link that holds more than its transport promises to. What the inner link has no room for waits
// in a queue at the sender, by reference if it is lent. The pipelines of a job with long links need
// that much room on every link, whatever carries it.
#pragma once

#include <tutti/transport.hpp>

namespace tutti {

// The result takes `messages` messages of any size before its reader releases one. `inner` must
// share no window, since a full window would let one slow reader block the queues of the others.
std::unique_ptr<Link> with_backlog(std::unique_ptr<Link> inner, size_t messages);

// The messages that a link must take for a plan that runs on groups of `depth` tiles. One group is
// to spare, since the executor reads from several peers in turn, and so releases a group later.
constexpr size_t backlog_for(size_t depth) { return (link_depth + 1) * depth; }

}  // namespace tutti
