// The function that libFuzzer calls.
#include "tests/fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, size_t size) {
  try {
    tutti::testing::fuzz({data, size});
  } catch (const tutti::Failure&) {
    // The input was refused.
  }
  return 0;
}
