// Sends, receives and probes.
#include "lib/api/submission.hpp"

using namespace tutti;

namespace {

Block block_of(const void* data, size_t count, tutti_dtype dtype, const char* name) {
  return {check_buffer(data, bytes_in(count, element_size(dtype), "count"), name), count};
}

}  // namespace

tutti_status tutti_send(tutti_comm* comm, const void* in, size_t count, tutti_dtype dtype, int peer,
                        uint64_t tag, const tutti_options* options, tutti_work** work) {
  return guarded([&] {
    const Submission submission(comm, options, work);
    if (submission.check_rank(peer, "peer") == submission.rank() && submission.blocks()) {
      refuse("a blocking send to oneself would wait for ever; take a work handle");
    }
    submission.submit({Transfer::Kind::send, dtype, peer, tag, block_of(in, count, dtype, "in")});
  });
}

tutti_status tutti_recv(tutti_comm* comm, void* out, size_t count, tutti_dtype dtype, int peer,
                        uint64_t tag, const tutti_options* options, tutti_work** work) {
  return guarded([&] {
    const Submission submission(comm, options, work);
    submission.submit({Transfer::Kind::receive, dtype, submission.check_rank(peer, "peer"), tag,
                       block_of(out, count, dtype, "out")});
  });
}

tutti_status tutti_probe(tutti_comm* comm, size_t* count, tutti_dtype* dtype, int peer,
                         uint64_t tag, const tutti_options* options, tutti_work** work) {
  return guarded([&] {
    const Submission submission(comm, options, work);
    submission.submit({.kind = Transfer::Kind::probe,
                       .peer = submission.check_rank(peer, "peer"),
                       .tag = tag,
                       .probed_count = &required(count, "count"),
                       .probed_dtype = &required(dtype, "dtype")});
  });
}
