#include "compat/nccl/errors.hpp"

#include <array>
#include <mutex>

#include "compat/nccl/abi.hpp"
#include "compat/nccl/log.hpp"

namespace tutti::nccl {
namespace {

// These have no destructors, since a static destructor may make a call that fails.
using ErrorText = std::array<char, 2048>;
std::mutex last_error_mutex;
ErrorText last_error_of_process;
thread_local ErrorText last_error_of_thread;
thread_local bool has_own_error = false;

}  // namespace

Error error_of(tutti_status status) {
  const char* const text = abi().last_error();
  switch (status) {
    case TUTTI_INVALID_ARGUMENT:
      return {ncclInvalidArgument, text};
    case TUTTI_UNSUPPORTED:
      return {ncclInvalidUsage, text};
    case TUTTI_MISMATCH:
      return {ncclInvalidUsage, text, true};
    case TUTTI_PEER_LOST:
    case TUTTI_TIMEOUT:
    case TUTTI_ABORTED:
      return {ncclRemoteError, text, true};
    default:
      return {ncclSystemError, text, true};
  }
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return {ncclSystemError, error.what()};
  }
}

ncclResult_t report(const char* function, const Error& error) {
  ErrorText& text = last_error_of_thread;
  *fmt::format_to_n(text.data(), text.size() - 1, "{}: {}", function, error.what()).out = '\0';
  has_own_error = true;
  if (!error.is_comm_failure) log(Level::warn, text.data());
  const std::lock_guard lock(last_error_mutex);
  last_error_of_process = text;
  return error.result;
}

// NCCL has one text for the whole process, but ranks that are threads each want their own.
const char* ncclGetLastError(ncclComm_t /*comm*/) {
  const std::lock_guard lock(last_error_mutex);
  if (!has_own_error) last_error_of_thread = last_error_of_process;
  return last_error_of_thread.data();
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr std::array texts{
      "no error",
      "CUDA error (tutti has logged the cause)",
      "system error (tutti has logged the cause)",
      "internal error (tutti has logged the cause)",
      "invalid argument (tutti has logged the cause)",
      "invalid usage (tutti has logged the cause)",
      "a remote rank was lost, was late or aborted (tutti has logged which)",
      "operation in progress"};
  return size_t(result) < texts.size() ? texts[result] : "unknown result code";
}

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, [&] { required(version, "version") = version_code; });
}

// The generated stubs call this. It logs the function's name once, and returns its result.
extern "C" int report_unsupported(const char* function) {
  const std::string text = fmt::format("{} is not supported by tutti's NCCL library", function);
  log_once(Level::warn, text);
  return report("NCCL 2.27", {ncclInvalidUsage, text, true});
}

}  // namespace tutti::nccl
