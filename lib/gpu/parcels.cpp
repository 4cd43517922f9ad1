#include "lib/gpu/parcels.hpp"

#include <bit>

#include "lib/os/log.hpp"
#include "lib/reduce/types.hpp"

namespace tutti::device {

Pinned Parcels::take_buffer(size_t capacity) {
  if (const std::lock_guard lock(mutex_); spare_.contains(capacity)) {
    return std::move(spare_.extract(capacity).mapped());
  }
  return make_pinned(gpu_, sizeof(Flags) + capacity);
}

// The steward gets the parcel before anything goes on the stream, since a full stream holds up the
// caller until the steward has let it go on.
void Parcels::enqueue(Work& work, const Transfer& transfer, cuda::Stream stream, bool has_handle) {
  const size_t bytes = transfer.block.count * types[transfer.dtype].size;
  const bool sends = transfer.kind == Transfer::Kind::send;
  std::list<Parcel> made;
  Flags* flags = nullptr;
  try {
    const size_t capacity = std::bit_ceil(std::max<size_t>(bytes, 4096));
    made.push_back({&work, &transfer, has_handle, capacity, take_buffer(capacity)});
    flags = &(made.front().flags() = {});
    if (!sends) post(made.front());
    {
      const std::lock_guard lock(mutex_);
      added_.splice(added_.end(), made);
      ++unfinished_;
    }
    const Address data = address_of(flags + 1);
    if (sends) {
      gpu_.copy(stream, data, address_of(transfer.block.data), bytes);
    } else {
      gpu_.wait(stream, address_of(&flags->arrived), 1);
      gpu_.copy(stream, address_of(transfer.block.data), data, bytes);
    }
    gpu_.write(stream, address_of(&flags->passed), 1);
  } catch (const std::exception&) {
    comm_.control().failure.set_local(current_failure());
    if (flags == nullptr) {
      const Failure failure = comm_.control().failure.cause();
      work.finish_device_part(&failure);
    } else {
      gpu_.synchronize(stream);
      word(flags->passed) = 1;
    }
    throw;
  }
}

void Parcels::post(Parcel& parcel) {
  try {
    Transfer transfer = *parcel.transfer;
    transfer.block.data = parcel.buffer.get() + sizeof(Flags);
    WorkHandle message = comm_.new_work();
    message->add(transfer);
    if (comm_.control().failure.is_set()) throw comm_.control().failure.cause();
    comm_.post(*message);
    parcel.message = std::move(message);
    const auto wake = [](void* self, tutti_status, const char*) {
      static_cast<Parcels*>(self)->wake_();
    };
    comm_.on_done(*parcel.message, wake, this);
  } catch (const std::exception&) {
    parcel.failure = current_failure();
  }
}

bool Parcels::advance() {
  {
    const std::lock_guard lock(mutex_);
    parcels_.splice(parcels_.end(), added_);
  }
  std::set<std::pair<int, uint64_t>> held_tags;
  const auto ended = [&](Parcel& parcel) {
    if (!has_ended(parcel, held_tags)) return false;
    finish(parcel);
    return true;
  };
  return parcels_.remove_if(ended) > 0;
}

// A send whose stream is late holds back the later ones with its peer and tag.
bool Parcels::has_ended(Parcel& parcel, std::set<std::pair<int, uint64_t>>& held_tags) {
  const bool passed = word(parcel.flags().passed) != 0;
  if (!parcel.message && !parcel.failure) {
    const std::pair tag(parcel.transfer->peer, parcel.transfer->tag);
    if (!(passed || abandoned_) || held_tags.contains(tag)) {
      held_tags.insert(tag);
      return false;
    }
    post(parcel);
  }
  if (parcel.message && !parcel.message->is_done()) return false;
  if (parcel.message && !parcel.failure) parcel.failure = parcel.message->failure();
  // Whoever sees the stream go on can then also see the failure.
  if (parcel.failure && !parcel.has_handle) comm_.control().failure.set(*parcel.failure);
  word(parcel.flags().arrived) = 1;
  if (!passed && abandoned_) parcel.failure = comm_.control().failure.cause();
  return passed || abandoned_;
}

void Parcels::finish(Parcel& parcel) {
  {
    const std::lock_guard lock(mutex_);
    spare_.emplace(parcel.capacity, std::move(parcel.buffer));
  }
  parcel.work->finish_device_part(parcel.failure ? &*parcel.failure : nullptr);
  --unfinished_;
}

}  // namespace tutti::device
