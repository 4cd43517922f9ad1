// The choices in carrying out a call that change its speed, but no bit of its result.
#pragma once

namespace tutti {

struct Algorithm;

// The default value is what the cost model and the built-in rules choose.
struct Method {
  const Algorithm* algorithm = nullptr;
  bool flips_streaming = false;  // Streams the output if the rule would not, and the reverse.
  bool single_copy = false;      // Lends private memory to other processes too.

  bool single_channel = false;  // Uses one channel however large the call, and so no helper.

  bool operator==(const Method&) const = default;
};

}  // namespace tutti
