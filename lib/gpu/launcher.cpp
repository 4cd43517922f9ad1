#include "lib/gpu/launcher.hpp"

#include <cstring>

#include "lib/reduce/types.hpp"

namespace tutti::device {
namespace {

// Returns false if the bytes do not fit.
template <uint32_t Capacity>
bool attach(cuda::Attachment<Capacity>& attachment, std::span<const std::byte> bytes) {
  attachment.bytes = uint32_t(bytes.size());
  if (bytes.size() > Capacity) return false;
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(attachment.here));
  return true;
}

// The fewest blocks that take no more rounds of channels than the most would.
uint32_t blocks_for(uint32_t channels, uint32_t most) {
  const uint32_t rounds = (channels + most - 1) / most;
  return (channels + rounds - 1) / rounds;
}

// A kernel may yield at each of its waits, and be resumed in vain about as often. The launches that
// it does not need end at once, and the last one spins if it has to.
uint64_t launches_for(const PreparedProgram& prepared, uint32_t blocks, bool is_served) {
  constexpr uint64_t most = 48;
  const uint64_t rounds = (prepared.channels + blocks - 1) / blocks;
  return std::min(most, 2 * prepared.waits * rounds + (is_served ? 6 : 2));
}

}  // namespace

Launcher::Launcher(Communicator& comm, std::shared_ptr<RankMemory> memory,
                   std::shared_ptr<Alarm> alarm, Calls& calls, Transfers& transfers, Hooks hooks)
    : comm_(comm),
      memory_(std::move(memory)),
      gpu_(memory_->gpu),
      alarm_(std::move(alarm)),
      calls_(calls),
      transfers_(transfers),
      hooks_(std::move(hooks)) {}

// Between a batch's sends and its receives come its collectives, so none waits for another.
void Launcher::launch(Work& work, cuda::Stream stream, const cuda::StreamInfo& info,
                      bool has_handle) {
  using enum Transfer::Kind;
  const size_t parts = work.operations().size() + work.transfers().size();
  Submission submission{work, stream, info, has_handle && info.capture == 0};
  std::optional<Failure> failure;
  work.start();
  try {
    const std::lock_guard lock(mutex_);
    if (info.capture != 0) submission.capture = &capture_for(submission);
    const bool has_collectives = !work.operations().empty();
    launch_transfers(submission, has_collectives ? std::optional(send) : std::nullopt);
    for (const Operation& operation : work.operations()) launch_collective(submission, operation);
    if (has_collectives) launch_transfers(submission, receive);
  } catch (const std::exception&) {
    // The other ranks may be in the call already, so this cannot be a mere refusal.
    comm_.control().failure.set_local(current_failure());
    hooks_.wake();
    if (info.capture == 0) gpu_.synchronize(stream);
    if (submission.abandon) submission.abandon();
    failure = comm_.report_failure();
  }
  // A captured call is done once it is in the graph.
  for (size_t part = submission.handed_over; part < parts; ++part) {
    work.finish_part(Traffic::gpu, failure ? &*failure : nullptr);
  }
  if (failure) throw Failure(*failure);
}

Launcher::OpenCapture& Launcher::capture_for(const Submission& submission) {
  std::erase_if(captures_,
                [](const auto& entry) { return entry.second.graph->is_destroyed.load(); });
  const auto found = captures_.find(submission.info.capture);
  if (found != captures_.end()) return found->second;
  const auto graph = std::make_shared<Graph>(memory_, alarm_);
  std::shared_ptr<void> kept(graph.get(), [graph](void*) { graph->is_destroyed = true; });
  OpenCapture open{graph, gpu_.join_capture(submission.stream, std::move(kept))};
  hooks_.add_graph(graph);
  return captures_[submission.info.capture] = std::move(open);
}

void Launcher::wake_proxy(const Submission& submission) const {
  OpenCapture* const open = submission.capture;
  if (open == nullptr) return hooks_.wake();
  if (std::exchange(open->wakes_proxy, true)) return;
  open->capture->notify_before(
      submission.stream, [](void* alarm) { static_cast<Alarm*>(alarm)->ring(); }, alarm_.get());
}

// The event of a graph that is gone is used again, since no thread that sees a graph go may call
// CUDA.
cuda::Event& Launcher::transfers_event_of(const std::shared_ptr<Graph>& graph) {
  auto& events = memory_->after_transfers;
  auto found =
      std::ranges::find_if(events, [&](const auto& one) { return one.first.lock() == graph; });
  if (found == events.end())
    found = std::ranges::find_if(events, [](const auto& one) { return one.first.expired(); });
  if (found == events.end()) found = events.emplace(found, graph, gpu_.make_event());
  found->first = graph;
  return *found->second;
}

bool Launcher::have_replayed_transfers_passed() {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(memory_->after_transfers,
                             [](const auto& one) { return one.second->has_passed(); });
}

// The sends come first, so a batch that needs several launches still cannot wait for itself.
void Launcher::launch_transfers(Submission& submission, std::optional<Transfer::Kind> only) {
  constexpr size_t bytes_per_block = 256 << 10;
  std::vector<const Transfer*> all;
  for (const Transfer::Kind kind : {Transfer::Kind::send, Transfer::Kind::receive}) {
    for (const Transfer& transfer : submission.work.transfers()) {
      if (transfer.kind == kind && only.value_or(kind) == kind) all.push_back(&transfer);
    }
  }
  const auto needs_hold = [](const Transfer& transfer) {
    return transfer.kind == Transfer::Kind::send && transfer.waits_in_kernel;
  };
  if (only != Transfer::Kind::send && std::ranges::any_of(submission.work.transfers(), needs_hold))
    all.push_back(&Transfers::hold);
  for (std::span rest(all); !rest.empty();) {
    const std::span some = rest.first(std::min<size_t>(rest.size(), cuda::max_transfers));
    rest = rest.subspan(some.size());
    size_t longest = 0;
    for (const Transfer* transfer : some)
      longest = std::max(longest, transfer->block.count * types[transfer->dtype].size);
    const auto batch = std::make_shared<Transfers::Batch>();
    if (submission.capture != nullptr) batch->graph = submission.capture->graph;
    batch->work = submission.work.share();
    batch->transfers.assign(some.begin(), some.end());
    batch->blocks =
        uint32_t(std::min<size_t>(1 + longest / bytes_per_block, memory_->transfer_blocks()));
    batch->has_handle = submission.has_handle;
    transfers_.add(batch);
    if (!batch->graph) submission.handed_over += some.size() - (some.back() == &Transfers::hold);
    submission.abandon = [batch] { batch->is_abandoned = true; };

    wake_proxy(submission);
    gpu_.set(submission.stream, address_of(&batch->gate().reached));
    gpu_.wait_until_set(submission.stream, address_of(&batch->gate().go));
    gpu_.launch(
        submission.stream,
        cuda::TransferLaunch{address_of(&memory_->control->stop), address_of(&batch->gate()),
                             address_of(batch->cells()), uint32_t(some.size())},
        batch->blocks);
    submission.abandon = nullptr;
    if (OpenCapture* const open = submission.capture)
      open->capture->end_transfers(submission.stream, transfers_event_of(open->graph));
  }
}

// Collectives share their links, so they run one after another whatever their streams. A replay may
// have been launched on any stream since the last call.
void Launcher::order_after_previous(const Submission& submission) {
  cuda::Event& event = *memory_->last_collective;
  if (submission.capture != nullptr) {
    has_captured_ = true;
    return submission.capture->capture->begin_collective(submission.stream, event);
  }
  const uint64_t stream = submission.info.id;
  if (std::exchange(last_stream_, stream).value_or(stream) != stream || has_captured_)
    event.block(submission.stream);
}

// A call that is repeated after a loss needs its input again. Memory that is outgrown stays, since
// a stream or a graph may still use it.
void Launcher::keep_input(cuda::Stream stream, cuda::Arguments& arguments) {
  cuda::UnevenBlock whole{.in = arguments.in,
                          .in_count = arguments.count * (arguments.many_in ? arguments.ranks : 1)};
  const std::span given = arguments.is_uneven ? std::span(blocks_) : std::span(&whole, 1);
  size_t bytes = 0;
  for (const cuda::UnevenBlock& block : given)
    bytes += round_up(block.in_count * arguments.element_size, cuda::pack_bytes);
  if (bytes > kept_bytes_) {
    kept_ = memory_->allocate(std::max(bytes, 2 * kept_bytes_));
    kept_bytes_ = std::max(bytes, 2 * kept_bytes_);
  }
  Address next = kept_;
  for (cuda::UnevenBlock& block : given) {
    const size_t size = block.in_count * arguments.element_size;
    gpu_.copy(stream, next, std::exchange(block.in, next), size);
    next += round_up(size, cuda::pack_bytes);
  }
  arguments.in = kept_;
}

// The block is never given back, and so lasts as long as any graph that names it.
Address Launcher::pinned_copy_of(std::span<const std::byte> program) {
  Address& copy = pinned_programs_[program.data()];
  if (copy == 0) copy = address_of(memory_->heap->copy_of(program).release());
  return copy;
}

void Launcher::launch_collective(Submission& submission, const Operation& operation) {
  constexpr size_t bytes_per_block = 32 << 10;  // A guess, until set-up is done.
  const cuda::Stream stream = submission.stream;
  const std::shared_ptr<Programs> programs = calls_.programs();
  const bool survives = comm_.control().membership != nullptr;
  const bool is_served = survives || !programs;
  Calls::Entry entry{submission.work.share(), operation};
  if (submission.capture != nullptr) entry.graph = submission.capture->graph;
  // A number that wraps skips 0.
  if (is_served) entry.request = ++requests_ != 0 ? requests_ : ++requests_;
  cuda::Launch launch{.state = memory_->card.pool,
                      .control = address_of(memory_->control),
                      .request = entry.request,
                      .has_handle = submission.has_handle,
                      .takes_turns = !programs || programs->topology.takes_turns,
                      .arguments = arguments_of(operation, comm_.rank(), comm_.size(), blocks_)};

  order_after_previous(submission);
  if (survives && overwrites_input(operation)) {
    keep_input(stream, launch.arguments);
    entry.operation.in_place = false;
  }
  if (const std::span bytes = std::as_bytes(std::span(blocks_)); !attach(launch.blocks, bytes)) {
    PinnedHeap::Block& block = entry.graph ? entry.graph->blocks.emplace_back() : entry.blocks;
    block = memory_->heap->copy_of(bytes);
    launch.blocks.elsewhere = address_of(block.get());
  }

  const size_t bytes = longest_block(operation) * launch.arguments.element_size;
  auto blocks =
      uint32_t(std::min<size_t>(1 + bytes / bytes_per_block, memory_->collective_blocks(0)));
  uint64_t launches = 1;
  // The root may be lost, and then there is no plan.
  if (programs && (!is_rooted(operation.call.collective) ||
                   std::ranges::binary_search(programs->topology.ranks, operation.call.root))) {
    const PreparedProgram prepared = programs->prepare(operation);
    blocks =
        blocks_for(prepared.channels, memory_->collective_blocks(programs->topology.ranks_on_gpu));
    if (launch.takes_turns) launches = launches_for(prepared, blocks, is_served);
    if (!is_served) {
      launch.schedule = prepared.schedule;
      if (!attach(launch.program, prepared.program))
        launch.program.elsewhere = pinned_copy_of(prepared.program);
    }
  }

  if (!entry.graph) {
    launch.ticket = entry.ticket = ++tickets_;
    ++submission.handed_over;
    hooks_.add_part();
    submission.abandon = [this, ticket = tickets_] { calls_.abandon(ticket); };
  }
  calls_.add(std::move(entry));
  if (is_served || launch.takes_turns || programs->topology.has_proxied_links)
    wake_proxy(submission);
  for (uint64_t index = 0; index < launches; ++index) {
    launch.resumes = index > 0;
    launch.may_yield = index + 1 < launches;
    if (launch.resumes) gpu_.wait_until_set(stream, address_of(&memory_->control->go));
    gpu_.launch(stream, launch, blocks);
  }
  submission.abandon = nullptr;
  cuda::Event& event = *memory_->last_collective;
  submission.capture != nullptr ? submission.capture->capture->end_collective(stream, event)
                                : event.record(stream);
}

}  // namespace tutti::device
