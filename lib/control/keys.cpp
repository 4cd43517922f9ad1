// This uses libsodium, which starts at once. OpenSSL takes milliseconds, and one host needs no TLS.
#include "lib/control/keys.hpp"

#include <fmt/core.h>
#include <sodium.h>

#include "lib/control/wire.hpp"

namespace tutti {
namespace {

void start_sodium() {
  static const bool started = sodium_init() >= 0;
  if (!started) throw Failure(TUTTI_SYSTEM_ERROR, "cannot start libsodium");
}

// BLAKE2b, which is a message authentication code when it is given a key.
void keyed_hash(std::span<char> digest, std::span<const std::byte> text, const Key& key) {
  start_sodium();
  crypto_generichash(reinterpret_cast<uint8_t*>(digest.data()), digest.size(),
                     reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                     reinterpret_cast<const uint8_t*>(key.data()), key.size());
}

}  // namespace

Key derive_key(std::initializer_list<std::string_view> parts) {
  Key key(crypto_generichash_KEYBYTES, 0);
  keyed_hash(key, encode(std::vector<std::string>(parts.begin(), parts.end())), {});
  return key;
}

Psk psk_of(const Key& key) {
  return {derive_key({key, "tls", "identity"}), derive_key({key, "tls", "secret"})};
}

Mac mac_of(const Key& key, std::span<const std::byte> message) {
  Mac mac;
  keyed_hash(mac, message, key);
  return mac;
}

bool are_equal(const Mac& one, const Mac& other) {
  return sodium_memcmp(one.data(), other.data(), one.size()) == 0;
}

uint64_t random_number() {
  start_sodium();
  uint64_t number = 0;
  randombytes_buf(&number, sizeof number);
  return number;
}

std::string random_text() {
  return fmt::format("{:016x}{:016x}", random_number(), random_number());
}

}  // namespace tutti
