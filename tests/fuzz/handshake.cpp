// What ranks tell each other in init: the hello, the message of each round, and the reply to a
// join.
#include "lib/bootstrap/protocol.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const size_t round = take_byte(input) % 5;
  const Bytes bytes(input.begin(), input.end());
  try {
    if (round == 0) decode_checked<Hello>(input);
    if (round == 1) encode(decode_message<JobInfo>(bytes));
    if (round == 2) encode(decode_message<Card>(bytes));
    if (round == 3) encode(decode_message<std::vector<Card>>(bytes));
    if (round == 4) decode_checked<JoinReply>(input);
  } catch (const Failure& failure) {
    assert(failure.status() > TUTTI_OK && failure.status() <= TUTTI_SYSTEM_ERROR);
  }
}

}  // namespace tutti::testing
