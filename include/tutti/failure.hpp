// The exception that carries every error inside the library and its transport modules. The C ABI
// turns it into a status, and keeps the other fields as the thread's last error.
#pragma once

#include <tutti/tutti.h>

#include <stdexcept>
#include <string>

namespace tutti {

// The text is for people. Code tells failures apart by the other fields.
class Failure : public std::runtime_error {
 public:
  Failure(tutti_status status, const std::string& text, int rank = -1, bool is_earlier = false)
      : runtime_error(text), status_(status), rank_(rank), is_earlier_(is_earlier) {}

  [[nodiscard]] tutti_status status() const { return status_; }
  // The rank that was lost, was late, aborted or met the error; or -1.
  [[nodiscard]] int rank() const { return rank_; }
  // Whether the call was never started, because the communicator had failed before.
  [[nodiscard]] bool is_earlier() const { return is_earlier_; }

 private:
  tutti_status status_;
  int rank_;
  bool is_earlier_;
};

}  // namespace tutti
