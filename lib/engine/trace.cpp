#include "lib/engine/trace.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/os/file_lock.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

constexpr size_t flush_bytes = 256 << 10;
constexpr double shortest_wait = 10e-6;

std::string name_field(const std::string& name) {
  using nlohmann::json;
  return ",\"name\":" + json(name).dump(-1, ' ', false, json::error_handler_t::replace);
}

Descriptor open_trace(const std::string& folder, const Card& first) {
  const uint64_t job = mix(mix(first.host, first.process), first.local_name);
  const std::string path = fmt::format("{}/tutti-{:016x}.json", folder, job);
  std::error_code reported_by_open;
  std::filesystem::create_directories(folder, reported_by_open);
  Descriptor file([&] { return open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666); });
  // Ranks that find the file empty all write the same bytes to the same place, which needs no lock.
  constexpr std::string_view start = "[\n";
  if (!file ||
      (lseek(file.get(), 0, SEEK_END) == 0 &&
       pwrite(file.get(), start.data(), start.size(), 0) != std::ssize(start)) ||
      fcntl(file.get(), F_SETFL, O_APPEND) != 0) {
    throw system_failure(fmt::format("write the trace {}", printable(path)));
  }
  return file;
}

}  // namespace

Trace::Trace(const Context& context, Traffic traffic)
    : file_(open_trace(context.settings.trace, context.roster().cards->front())),
      verbosity_(context.settings.verbosity),
      wall_offset_(
          std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch())
              .count() -
          now()) {
  const Roster& roster = context.roster();
  const int process = roster.card_of_rank[roster.rank];
  // Thread 0 is special to viewers, and they take no number above 31 bits.
  const uint64_t thread = mix(mix(roster.id, process), uint64_t(traffic)) % INT32_MAX + 1;
  track_ = fmt::format("\"pid\":{},\"tid\":{}", process + 1, thread);
  const auto set_name = [&](const std::string& what, const std::string& name) {
    add('M', now(),
        fmt::format("{},\"args\":{{{}}}", name_field(what), name_field(name).substr(1)));
  };
  if (traffic != Traffic::collective) return;
  set_name("process_name",
           fmt::format("rank {} on {}", process, roster.card(roster.rank).host_name));
  set_name("thread_name", roster.name.empty() ? "collectives" : roster.name);
}

void Trace::begin_call(const Call& call, std::string_view label) {
  in_call_ = true;
  add('B', now(),
      fmt::format("{},\"args\":{{\"call\":{}}}", name_field(describe(call, label)), ++calls_));
}

void Trace::end_call() {
  if (!std::exchange(in_call_, false)) return;
  const double moment = now();
  end_wait(moment);
  add('E', moment);
}

void Trace::note_progress(bool moved, int awaited) {
  if (!moved && awaited == awaited_) return;
  const double moment = now();
  end_wait(moment);
  awaited_ = awaited;
  waiting_since_ = moment;
}

void Trace::end_wait(double moment) {
  const int peer = std::exchange(awaited_, -1);
  if (peer < 0 || moment - waiting_since_ < shortest_wait) return;
  add('B', waiting_since_, name_field(fmt::format("wait for rank {}", peer)));
  add('E', moment);
}

void Trace::begin_transfer(const void* id, const std::string& name) {
  add('b', now(),
      fmt::format(R"(,"cat":"transfer","id2":{{"local":"{}"}}{})", id, name_field(name)));
}

void Trace::end_transfer(const void* id, const std::string& name) {
  add('e', now(),
      fmt::format(R"(,"cat":"transfer","id2":{{"local":"{}"}}{})", id, name_field(name)));
}

void Trace::add(char phase, double moment, const std::string& fields) {
  fmt::format_to(std::back_inserter(pending_), "{{\"ph\":\"{}\",\"ts\":{:.2f},{}{}}},\n", phase,
                 (wall_offset_ + moment) * 1e6, track_, fields);
  if (pending_.size() > flush_bytes) flush();
}

// Only NFS needs the lock for appending. So if a stopped rank holds it, this rank writes without
// it, and does not wait for it again until it has been seen free.
void Trace::flush() {
  if (file_ && !pending_.empty()) {
    lock_is_stuck_ = !lock_file(file_, lock_is_stuck_ ? 0 : file_lock_seconds);
    if (write(file_.get(), pending_.data(), pending_.size()) != std::ssize(pending_)) {
      warn_once(verbosity_, "the trace ends here, because it cannot be written; is the disk full?");
      file_ = {};
    }
    if (file_) flock(file_.get(), LOCK_UN);
  }
  pending_.clear();
}

}  // namespace tutti
