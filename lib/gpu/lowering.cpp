#include "lib/gpu/lowering.hpp"

#include <fmt/core.h>

#include <map>
#include <set>
#include <tutti/failure.hpp>

#include "transports/cuda_ipc/interpreter.hpp"

namespace tutti::device {
namespace {

static_assert(int(Place::input) == int(cuda::Place::input) &&
              int(Place::output) == int(cuda::Place::output) &&
              int(Place::scratch) == int(cuda::Place::scratch) &&
              int(Place::peer) == int(cuda::Place::peer));

class Lowering {
 public:
  Lowering(const Plan& plan, std::span<const cuda::LinkEnd> by_rank)
      : plan_(plan), by_rank_(by_rank) {
    for (const Step& step : plan.steps) add(step);
  }

  [[nodiscard]] std::vector<uint64_t> words() const {
    const cuda::Program sizes{uint32_t(links_.size()),       uint32_t(groups_.size()),
                              uint32_t(steps_.size()),       uint32_t(operands_.size()),
                              uint32_t(blocks_.size()),      uint32_t(plan_.stages),
                              uint32_t(plan_.scratch_slots), uint32_t(plan_.scratch_tiles)};
    std::vector<std::byte> bytes;
    const auto append = [&](const auto&... arrays) {
      (std::ranges::copy(std::as_bytes(std::span(arrays)), std::back_inserter(bytes)), ...);
    };
    append(std::span(&sizes, 1), links_, groups_, steps_, operands_, blocks_);
    std::vector<uint64_t> words((bytes.size() + 7) / 8);
    std::memcpy(words.data(), bytes.data(), bytes.size());
    return words;
  }

 private:
  enum class Kind : uint8_t { sends, receives, other };

  void add(const Step& planned) {
    const std::span sources = plan_.sources(planned), destinations = plan_.destinations(planned);
    if (sources.size() > cuda::max_terms || by_rank_.size() > INT16_MAX) {
      throw Failure(
          TUTTI_UNSUPPORTED,
          fmt::format("on CUDA memory there may be {} ranks, and one step of an algorithm "
                      "may add {} terms",
                      INT16_MAX, cuda::max_terms));
    }
    cuda::Step step{.first_block = uint32_t(blocks_.size()),
                    .blocks = planned.blocks.count,
                    .first_operand = uint32_t(operands_.size()),
                    .sources = uint16_t(sources.size()),
                    .destinations = uint16_t(destinations.size()),
                    .own_term = -1,
                    .from = cuda::Place::peer,
                    .to = cuda::Place(destinations.front().place),
                    .lent = cuda::Place::peer};
    for (const Operand& source : sources) {
      if (source.place != Place::peer) {
        step.own_term = int16_t(&source - sources.data());
        step.from = cuda::Place(source.place);
      }
      add(source, true);
    }
    for (const Operand& destination : destinations) add(destination, false);
    for (const int block : plan_.blocks(planned)) {
      blocks_.push_back({uint32_t(block), uint32_t(std::max(0, plan_.scratch_slot[block]))});
    }

    // Scratch soon changes, and several blocks do not lie side by side.
    const bool only_sends = step.sources == 1 && step.own_term == 0 && step.to == cuda::Place::peer;
    const cuda::Place result = only_sends ? step.from : step.to;
    if (step.blocks == 1 && result != cuda::Place::scratch) step.lent = result;

    const bool only_receives = step.sources == 1 && step.own_term < 0 && step.destinations == 1 &&
                               step.to != cuda::Place::peer;
    join_group(planned, only_sends ? Kind::sends : only_receives ? Kind::receives : Kind::other);
    steps_.push_back(step);
  }

  void add(const Operand& operand, bool is_source) {
    int link = -1;
    if (operand.place == Place::peer) {
      const auto [entry, is_new] = link_of_.try_emplace(operand.peer, links_.size());
      if (is_new) links_.push_back(by_rank_[operand.peer]);
      link = entry->second;
    }
    operands_.push_back({uint32_t(steps_.size()), int16_t(link), is_source, operand.partial});
  }

  // The steps of a group run at once, so they must share no link, and write no block twice.
  void join_group(const Step& step, Kind kind) {
    const uint32_t operands = step.sources.count + step.destinations.count;
    std::set<int> peers, written;
    for (const Operand& operand :
         kind == Kind::sends ? plan_.destinations(step) : plan_.sources(step)) {
      peers.insert(operand.peer);
    }
    if (kind == Kind::receives)
      written.insert(plan_.blocks(step).begin(), plan_.blocks(step).end());
    const auto meets = [](const std::set<int>& one, const std::set<int>& other) {
      return std::ranges::any_of(one, [&](int its) { return other.contains(its); });
    };
    if (kind == Kind::other || kind != kind_ || groups_.back().stage != uint32_t(step.stage) ||
        groups_.back().operands + operands > cuda::shared_ports || meets(peers, peers_) ||
        meets(written, written_)) {
      groups_.push_back({.first_step = uint32_t(steps_.size()),
                         .first_operand = uint32_t(operands_.size()) - operands,
                         .stage = uint32_t(step.stage)});
      kind_ = kind;
      peers_.clear();
      written_.clear();
    }
    ++groups_.back().steps;
    groups_.back().operands += operands;
    peers_.merge(peers);
    written_.merge(written);
  }

  const Plan& plan_;
  const std::span<const cuda::LinkEnd> by_rank_;
  std::map<int, int> link_of_;
  std::vector<cuda::LinkEnd> links_;
  std::vector<cuda::Group> groups_;
  std::vector<cuda::Step> steps_;
  std::vector<cuda::Operand> operands_;
  std::vector<cuda::Block> blocks_;

  // These describe the last group.
  Kind kind_ = Kind::other;
  std::set<int> peers_;
  std::set<int> written_;
};

}  // namespace

std::vector<uint64_t> lower(const Plan& plan, std::span<const cuda::LinkEnd> links) {
  return Lowering(plan, links).words();
}

}  // namespace tutti::device
