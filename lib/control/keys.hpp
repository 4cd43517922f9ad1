// The keys by which the ranks of a job know each other, and the random numbers that they come from.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <string_view>

#include "lib/os/tls.hpp"

namespace tutti {

// Keys are secret bytes. The empty key is for frames that anyone may send.
using Key = std::string;
// A message authentication code, which proves that the message's sender knows a key.
using Mac = std::array<char, 16>;

Key derive_key(std::initializer_list<std::string_view> parts);
Psk psk_of(const Key& key);
Mac mac_of(const Key& key, std::span<const std::byte> message);
// Takes the same time wherever they differ.
bool are_equal(const Mac& one, const Mac& other);

uint64_t random_number();
// 128 random bits, in hexadecimal.
std::string random_text();

}  // namespace tutti
