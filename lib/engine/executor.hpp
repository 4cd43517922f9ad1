// Runs this rank's plan for one collective, tile by tile, in the order that algorithms/plan.hpp
// defines. It is a cursor: it goes as far as it can without waiting, and says what stopped it.
#pragma once

#include <optional>

#include "lib/engine/links.hpp"
#include "lib/engine/operation.hpp"
#include "lib/engine/repertoire.hpp"

namespace tutti {

// What the executor is waiting for.
struct Need {
  enum class Kind : uint8_t { link, message, room, reading };

  Kind kind = Kind::link;
  int peer = -1;

  bool operator==(const Need&) const = default;
};

// A peer's message cannot be used.
struct BadMessage : std::exception {
  enum class Kind : uint8_t { other_call, other_count, withdrawn };

  BadMessage(Kind what, int from, size_t sent = 0, size_t expected = 0)
      : kind(what), peer(from), sent_count(sent), expected_count(expected) {}

  Kind kind;
  int peer;
  size_t sent_count;
  size_t expected_count;
};

class Executor {
 public:
  Executor(Links& links, int size) : links_(links), size_(size) {}

  // The operation and the recipe must stay until the executor is done.
  void start(const Operation& operation, const Recipe& recipe, uint64_t signature);
  // Returns true when it is done, and no peer needs the caller's buffers any more.
  bool advance();

  // After an `advance` that was not the last.

  // Whether it did anything, or has come to wait for something else.
  [[nodiscard]] bool moved() const { return moved_; }
  [[nodiscard]] Need need() const { return need_; }
  // The peer that is awaited.
  [[nodiscard]] int culprit() const;
  // A peer that is gone, and without which the current step cannot be done.
  std::optional<int> find_lost_peer();

 private:
  // Some elements of the current step that lie side by side wherever it reads or writes them.
  struct Piece {
    std::array<std::byte*, 3> at;  // By Place.
    size_t count;

    [[nodiscard]] std::byte* in(Place place) const { return at[size_t(place)]; }
  };

  bool link_up();
  bool stall(Need need);
  std::optional<int> flush();

  void cut(const Step& step, size_t tile);
  Piece piece_of(int block, size_t tile, bool receives);
  [[nodiscard]] size_t width(const Operand& operand) const;

  bool perform(const Step& step);
  bool await_messages(std::span<const Operand> sources);
  [[noreturn]] void reject(const Message& message, int peer) const;
  bool fetch_messages(std::span<const Operand> sources, std::byte* target);
  void produce(std::byte* out, const Piece& piece, std::span<const Operand> sources, bool partial);
  void release(std::span<const Operand> sources);
  void send(std::span<const Operand> peers, const std::byte* data, size_t size, Lending lending);

  Links& links_;
  const int size_;

  // Of the call.
  const Operation* operation_ = nullptr;
  const Recipe* recipe_ = nullptr;
  const Plan* plan_ = nullptr;
  Tiling tiling_;
  size_t in_stride_ = 0;  // Bytes from one block to the next, if each has its own part of a buffer.
  size_t out_stride_ = 0;
  uint64_t call_signature_ = 0;
  std::array<Lending, 3> lending_{};  // By Place.

  // The cursor.
  size_t iteration_ = 0;
  size_t step_ = 0;
  bool is_cut_ = false;
  bool moved_ = false;
  Need need_;

  // Of the current step.
  std::vector<Piece> pieces_;
  size_t count_ = 0;
  uint64_t signature_ = 0;
  std::vector<Term> terms_;  // For each source, where its next piece lies.

  std::vector<std::byte> scratch_;
  std::vector<std::byte> scaled_;  // A piece of the input times the factor.
};

}  // namespace tutti
