// The timeline that the `trace` setting writes.
#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/support/messages.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

struct Slice {
  int rank;
  std::string name;
  double begin;
  double end = 0;  // 0 if it never ended.
};

// Empty until the file is there and ends in a whole line.
std::vector<Slice> read_slices(const Folder& folder) {
  const std::vector<std::filesystem::path> files(
      std::filesystem::directory_iterator(folder.path("new/traces")), {});
  REQUIRE(files.size() == 1);
  std::string text = folder.read(files.front());
  if (!text.ends_with(",\n")) return {};
  text.replace(text.size() - 2, 2, "]");

  std::vector<Slice> slices;
  std::map<std::string, std::vector<size_t>> open;
  for (const nlohmann::json& event : nlohmann::json::parse(text)) {
    const std::string phase = event["ph"];
    std::vector<size_t>& stack =
        open[event["tid"].dump() + event.value("id2", event["pid"]).dump()];
    if (phase == "B" || phase == "b") {
      stack.push_back(slices.size());
      slices.push_back({event["pid"].get<int>() - 1, event["name"], event["ts"]});
    } else if (phase != "M") {
      REQUIRE(!stack.empty());
      slices[stack.back()].end = event["ts"];
      stack.pop_back();
    }
  }
  return slices;
}

std::optional<Slice> find_slice(const std::vector<Slice>& slices, int rank, std::string_view name) {
  const auto found = std::ranges::find_if(
      slices, [&](const Slice& slice) { return slice.rank == rank && contains(slice.name, name); });
  return found == slices.end() ? std::nullopt : std::optional(*found);
}

TEST_CASE("a trace holds all ranks' calls, and shows the straggler while the job runs") {
  const Folder folder;
  Job job({.settings = {{"trace", folder.path("new/traces")}}}, [](Rank& me) {
    const tutti_options odd{.struct_size = sizeof odd, .label = "\"},\\ \xff{}"};
    RANK_OK(tutti_allreduce(me.comm, nullptr, nullptr, 0, TUTTI_INT8, TUTTI_MAX, &odd, nullptr));
    me.rank == 0 ? send(me, {1, 7, 24}) : receive(me, {0, 7, 24});
    me.signal("begun");
    if (me.rank == 1) me.await("seen");
    RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  });
  job.await("begun", 2);
  await("the unfinished call",
        [&] { return find_slice(read_slices(folder), 0, "barrier").has_value(); });
  CHECK(find_slice(read_slices(folder), 0, "barrier")->end == 0);
  job.signal("seen");
  job.finish();

  const std::vector<Slice> slices = read_slices(folder);
  for (const Slice& slice : slices) CHECK(slice.end >= slice.begin);
  CHECK(find_slice(slices, 1, "allreduce(0 x int8, max, label \"\"},"));
  CHECK(find_slice(slices, 0, "send(24 x uint8, to rank 1, tag 7)"));
  CHECK(find_slice(slices, 1, "recv(24 x uint8, from rank 0, tag 7)"));
  const Slice early = find_slice(slices, 0, "barrier").value();
  const Slice late = find_slice(slices, 1, "barrier").value();
  CHECK(std::ranges::any_of(slices, [&](const Slice& wait) {
    return wait.rank == 0 && wait.name == "wait for rank 1" && wait.begin >= early.begin &&
           wait.begin < late.begin && late.begin < wait.end;
  }));
}

TEST_CASE("a trace that cannot be written fails init, and names its folder") {
  const Folder folder;
  folder.write("file", "");
  run({.size = 1, .settings = {{"trace", folder.path("file/traces")}}, .init = false},
      [](Rank& me) {
        RANK_FAILS(me.init(), TUTTI_SYSTEM_ERROR, "file/traces", "Not a directory");
      });
}

}  // namespace
}  // namespace tutti::testing
