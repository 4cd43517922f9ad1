#include "tests/simulation/flow.hpp"

#include <set>

#include "lib/engine/p2p/match_queue.hpp"
#include "tests/support/reference.hpp"

namespace tutti::simulation {
namespace {

constexpr size_t margin_bytes = 17;
constexpr std::byte blank_byte{0x5a};
const Pattern blank{{&blank_byte, 1}};

size_t bytes_in(const Contents& contents) {
  return contents.count * testing::element_size(contents.dtype);
}

std::string list_outcomes(const std::deque<Request>& requests) {
  std::string text;
  for (const Request& request : requests) {
    if (!request.status) continue;
    text += fmt::format("\n  {}: status {}", describe(request), static_cast<int>(*request.status));
  }
  return text;
}

}  // namespace

void Request::begin(uint64_t key) {
  is_posted_ = true;
  key_ = key;
  probed_count = &found_count_;
  probed_dtype = &found_dtype_;
  memory_.assign(bytes_in(contents()) + 2 * margin_bytes, blank_byte);
  block.data = memory_.data() + margin_bytes;
  if (kind == Kind::send) Pattern::noise(key).fill({block.data, bytes_in(contents())});
}

void Request::end(tutti_status outcome) {
  require(is_pending(), "a transfer was finished twice");
  status = outcome;
  const std::span memory(memory_);
  require(!blank.find_difference(memory.first(margin_bytes)) &&
              !blank.find_difference(memory.last(margin_bytes)),
          "a transfer wrote outside its buffer");
  const std::span buffer = memory.subspan(margin_bytes, bytes_in(contents()));
  if (kind == Kind::send) {
    require(!Pattern::noise(key_).find_difference(buffer), "a send changed its buffer");
    std::ranges::fill(buffer, blank_byte);
  } else if (outcome == TUTTI_MISMATCH) {
    require(!blank.find_difference(buffer), "a receive that did not match wrote to its buffer");
  } else {
    // A later write to the buffer cannot reach this copy, and the sanitizer would see it.
    memory_ = std::vector(memory_);
  }
}

bool Request::is_explained_by(const Request& send) const {
  if (has_failed()) return true;
  if (kind == Kind::probe) return found() == Contents{send.block.count, send.dtype};
  if (status == TUTTI_MISMATCH) return contents() != send.contents();
  const std::span buffer = std::span(memory_).subspan(margin_bytes, bytes_in(contents()));
  return send.status != TUTTI_TIMEOUT && contents() == send.contents() &&
         !Pattern::noise(send.key_).find_difference(buffer);
}

// A send that timed out may or may not have been seen, so this follows all the places in the list
// of sends that the receives can have reached.
void Flow::verify(bool has_both_ends) const {
  const auto complain = [&](const std::string& what) {
    throw Violation(fmt::format("from rank {} to rank {}, {}:{}{}", from, to, what,
                                list_outcomes(sends), list_outcomes(receives)));
  };
  std::set<size_t> places{0};
  const auto skip_timeouts = [&] {
    for (const size_t place : places) {
      if (place < sends.size() && sends[place].status == TUTTI_TIMEOUT) places.insert(place + 1);
    }
  };
  for (size_t index = 0; index < receives.size(); ++index) {
    const Request& receive = receives[index];
    if (!receive.status || receive.status == TUTTI_TIMEOUT) continue;
    skip_timeouts();
    std::set<size_t> next = receive.has_failed() && !has_both_ends ? places : std::set<size_t>();
    for (const size_t place : places) {
      if (place == sends.size() || !receive.is_explained_by(sends[place])) continue;
      next.insert(receive.kind == Transfer::Kind::probe && !receive.has_failed() ? place
                                                                                 : place + 1);
    }
    if (next.empty()) complain(fmt::format("receive {} did not get the next message", index));
    places = std::move(next);
  }
  skip_timeouts();
  if (has_both_ends && !places.contains(sends.size()))
    complain("a message never arrived, and no receive was told");
}

bool Flow::is_stuck() const {
  const auto has_ended = [](const Request& send) {
    return send.status && send.status != TUTTI_TIMEOUT;
  };
  const auto has_data = [](const Request& receive) {
    return receive.kind == Transfer::Kind::receive && receive.status == TUTTI_OK;
  };
  return std::ranges::any_of(sends, &Request::is_pending) &&
         (std::ranges::any_of(receives, &Request::is_pending) ||
          std::ranges::count_if(receives, has_data) > std::ranges::count_if(sends, has_ended));
}

}  // namespace tutti::simulation
