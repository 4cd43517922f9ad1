// The lines with which a launcher's PMI server answers.
#include "lib/bootstrap/stores/store.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  // A process has one connection for its whole life.
  static const SocketPair& pair = *new SocketPair;
  for (const int socket : {pair.near.get(), pair.far.get()}) {
    for (std::array<std::byte, 4096> rest{}; read_some(socket, rest) > 0U;) continue;
  }
  const size_t choice = take_byte(input);
  pair.feed(input);
  // No request waits in vain, even the one that ends the connection at exit.
  pair.feed(Bytes(64, std::byte{'\n'}));
  InitDeadline deadline(Settings{});
  const auto store =
      (choice % 2 == 0 ? open_pmi_names : open_pmi_values)(pair.near.get(), deadline);
  if (choice / 2 % 2 == 0) return store->publish("key", "value");
  if (const std::optional<std::string> value = store->next("key")) {
    const std::string_view text(reinterpret_cast<const char*>(input.data()), input.size());
    assert(value->find_first_of(" \n") == std::string::npos &&
           text.find("=" + *value) != std::string::npos);
  }
}

}  // namespace tutti::testing
