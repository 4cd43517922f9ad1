// Work handles and batches.
#include "lib/api/handles.hpp"

using namespace tutti;

namespace {

// Work that has failed is done too, so `done` is set before that can be thrown.
tutti_status report_done(tutti_work* handle, int* done, const auto& is_done) {
  return guarded([&] {
    Work& work = work_of(handle);
    required(done, "done") = 0;
    try {
      *done = is_done(work.communicator(), work) ? 1 : 0;
    } catch (const Failure&) {
      *done = work.is_done() ? 1 : 0;
      throw;
    }
  });
}

}  // namespace

tutti_status tutti_work_test(tutti_work* work, int* done) {
  return report_done(work, done, [](Communicator& comm, Work& its) { return comm.test(its); });
}

tutti_status tutti_work_wait(tutti_work* work) {
  return guarded([&] { work_of(work).communicator().wait(work_of(work), forever); });
}

tutti_status tutti_work_wait_for(tutti_work* work, double seconds, int* done) {
  return report_done(work, done, [&](Communicator& comm, Work& its) {
    if (!(seconds >= 0)) refuse("seconds is {}, but must be 0 or more", seconds);
    return comm.wait(its, now() + seconds);
  });
}

tutti_status tutti_work_on_done(tutti_work* work, tutti_callback callback, void* context) {
  return guarded([&] {
    required(callback, "callback");
    work_of(work).communicator().on_done(work_of(work), callback, context);
  });
}

tutti_status tutti_work_active(tutti_work* work, int32_t* mask) {
  return guarded([&] {
    const Work& its = work_of(work);
    if (!its.is_done()) refuse("work is not done yet, so who takes part is not known");
    its.communicator().write_active(&its, &required(mask, "mask"));
  });
}

tutti_status tutti_work_release(tutti_work* work) {
  if (work != nullptr && !work_of(work).communicator().is_inherited()) work_of(work).release();
  return TUTTI_OK;
}

tutti_status tutti_batch_create(tutti_comm* comm, tutti_batch** batch) {
  return guarded([&] {
    required(batch, "batch") = nullptr;
    *batch = new tutti_batch{communicator_of(comm).new_work()};
  });
}

tutti_status tutti_batch_post(tutti_batch* batch, tutti_work** work) {
  return guarded([&] {
    WorkHandle& draft = required(batch, "batch").draft;
    // Before the draft is taken, so that a batch that is refused keeps its operations.
    if (work == nullptr && !draft->is_on_device()) refuse_in_callback();
    draft->set_gpu_calls(draft->communicator().gpu_calls());
    launch(std::exchange(draft, draft->communicator().new_work()), batch->stream, work);
  });
}

tutti_status tutti_batch_destroy(tutti_batch* batch) {
  if (batch != nullptr && !batch->draft->communicator().is_inherited()) delete batch;
  return TUTTI_OK;
}
