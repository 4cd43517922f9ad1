#include "lib/gpu/transfers.hpp"

#include "lib/gpu/transfer_end.hpp"
#include "lib/reduce/types.hpp"

namespace tutti::device {

Transfers::Transfers(Communicator& comm, RankMemory& memory, Mapper& mapper, Hooks hooks)
    : comm_(comm), memory_(memory), mapper_(mapper), hooks_(std::move(hooks)) {}

// A graph that outlives its communicator still needs its gate and its cells.
Transfers::~Transfers() {
  open_gates();
  for (const std::shared_ptr<Batch>& batch : batches_) {
    if (batch->graph) batch->graph->blocks.push_back(std::move(batch->block));
  }
}

// A small message takes no longer to send than its offer does.
bool Transfers::may_stream(const Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  return transfer.peer != memory_.rank && memory_.is_near(transfer.peer) &&
         !peers_[transfer.peer].is_unusable &&
         transfer.block.count * types[transfer.dtype].size >= min_lent_bytes;
}

// A receive is posted at once, so that it keeps its place among those on host memory.
std::list<Transfers::End> Transfers::ends_of(const std::shared_ptr<Batch>& batch) {
  std::list<End> ends;
  for (size_t index = 0; index < batch->transfers.size(); ++index)
    ends.emplace_back(*this, batch, index);
  for (End& end : ends) {
    hooks_.add_part();
    if (!end.sends && end.has_place()) end.post();
  }
  return ends;
}

void Transfers::add(const std::shared_ptr<Batch>& batch) {
  const size_t count = batch->transfers.size();
  batch->block =
      memory_.heap->take(sizeof(cuda::TransferGate) + count * sizeof(cuda::TransferCell));
  batch->gate() = {};
  if (batch->graph) has_captured_ = true;
  batch->is_placed_late = has_captured_;
  for (size_t index = 0; index < count; ++index) {
    const Transfer& transfer = *batch->transfers[index];
    batch->cells()[index] = {.data = address_of(transfer.block.data),
                             .bytes = transfer.block.count * types[transfer.dtype].size,
                             .sends = transfer.kind == Transfer::Kind::send};
    batch->opens_at_once |= transfer.waits_in_kernel;
  }
  if (batch->opens_at_once && !batch->graph) batch->open();
  std::list<std::shared_ptr<Batch>> added{batch};
  std::list<End> ends = batch->graph ? std::list<End>() : ends_of(batch);
  const std::lock_guard lock(mutex_);
  for (const End& end : ends) {
    if (end.sends && !end.is_hold) unposted_sends_.emplace(end.transfer.peer, end.transfer.tag);
  }
  added_ends_.splice(added_ends_.end(), ends);
  added_batches_.splice(added_batches_.end(), added);
  // The lane looks no more at a graph that is captured as the communicator fails.
  if (word(memory_.control->stop) != 0) word(batch->gate().go) = 1;
}

bool Transfers::has_unposted_send(int peer, uint64_t tag) {
  const std::lock_guard lock(mutex_);
  return unposted_sends_.contains({peer, tag});
}

bool Transfers::has_undelivered_send(const Work& work) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      ends_, [&](const End& end) { return end.batch->work.get() == &work && end.holds_stream(); });
}

bool Transfers::begin_runs() {
  bool moved = false;
  batches_.remove_if([&](const std::shared_ptr<Batch>& batch) {
    if (word(batch->gate().reached) == 0) return batch->graph && batch->graph->is_destroyed;
    moved = true;
    if (batch->graph) {
      // The previous replay is over, and this one waits at the gate.
      word(batch->gate().reached) = 0;
      for (End& end : ends_) end.look_at_kernel();
      for (cuda::TransferCell& cell : std::span(batch->cells(), batch->transfers.size())) {
        cell = {cell.data, cell.bytes, cell.sends};
      }
      batch->is_open = false;
      if (batch->opens_at_once) batch->open();
      ends_.splice(ends_.end(), ends_of(batch));
    }
    std::list<End> placed;
    for (auto next = ends_.begin(); next != ends_.end();) {
      const auto end = next++;
      if (end->batch != batch) continue;
      end->on_reached();
      if (batch->is_placed_late) placed.splice(placed.end(), ends_, end);
    }
    ends_.splice(ends_.end(), placed);
    return !batch->graph;
  });
  return moved;
}

bool Transfers::advance(const Failure* cause) {
  {
    const std::lock_guard lock(mutex_);
    ends_.splice(ends_.end(), added_ends_);
    batches_.splice(batches_.end(), added_batches_);
  }
  if (cause != nullptr) open_gates();
  bool moved = cause == nullptr && begin_runs();

  // A send that is not posted yet holds back the later ones with its peer and tag.
  std::set<std::pair<int, uint64_t>> held;
  for (auto end = ends_.begin(); end != ends_.end();) {
    moved |= end->advance(cause);
    if (const std::pair tag(end->transfer.peer, end->transfer.tag);
        end->has_place() && !end->is_posted()) {
      if (end->is_ready_to_post() && !(end->sends && held.contains(tag))) {
        end->post();
        if (const std::lock_guard lock(mutex_); end->sends && !end->batch->graph)
          unposted_sends_.erase(unposted_sends_.find(tag));
        moved = true;
      } else {
        held.insert(tag);
      }
    }
    if (!end->has_ended()) {
      ++end;
      continue;
    }
    const std::shared_ptr<Batch> batch = end->batch;
    Work* const work = batch->graph || end->is_hold ? nullptr : batch->work.get();
    const std::optional<Failure> failure = end->failure();
    end = ends_.erase(end);
    hooks_.finish(work, failure ? &*failure : nullptr);
    moved = true;
  }
  return moved;
}

void Transfers::request_mappings() {
  const std::lock_guard lock(mutex_);
  for (const auto& [peer, card] : std::exchange(unmapped_, {})) mapper_.request(card, peer);
}

void Transfers::open_gates() {
  const std::lock_guard lock(mutex_);
  batches_.splice(batches_.end(), added_batches_);
  for (const std::shared_ptr<Batch>& batch : batches_) word(batch->gate().go) = 1;
  for (const End& end : ends_) word(end.batch->gate().go) = 1;
}

}  // namespace tutti::device
