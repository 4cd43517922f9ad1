// The messages between the launcher and a host's agent, and the byte stream that carries them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tools/run/system.hpp"

namespace tutti::run {

enum class Kind : uint32_t {
  // To the agent, before the ranks start.
  argument,   // text: the next word of the command
  variable,   // text: NAME=VALUE
  directory,  // text: the working directory
  rank,       // rank: a rank that this host runs
  host,       // rank: this host's number among the job's
  terminal,   // value: a stream of the launcher that is a terminal; text: its rows and columns
  silence,    // value: the seconds of silence after which the launcher counts as lost
  restarts,   // value: how often each rank may be replaced; may be sent again, to lower it
  reserve,    // text: addresses of the other hosts, one on each line; answered by `reserved`
  start,      // text: the Binding
  // To the agent, afterwards.
  input,         // text: bytes for rank 0's stdin, or none at its end; answered by `input_taken`
  output_taken,  // value: 1 or 2; rank: how many bytes of `output` that stream has taken
  signal,        // value: a signal for every rank
  end,           // value: the milliseconds after which the ranks are terminated
  // To the launcher.
  hello,     // text: the address at which ssh reached this host, if it did
  reserved,  // text: the host's address towards the other hosts, if any; value: tutti's port;
             // rank: PyTorch's port
  input_taken,
  bound,     // rank; text: its CPUs
  output,    // rank; value: 1 for stdout or 2 for stderr; text
  killing,   // rank: a rank that the job has left out, and that the agent is killing
  exited,    // rank; value: its wait status
  replaced,  // as `exited`, for a rank that had joined the job and has been started again
  lost,      // as `exited`, for a rank that had joined the job and is not replaced
  error,     // text: why the agent gives up; value: the job's status
  done,      // the last message
  // Both ways.
  left_out,  // text: the name of a process that the job has left out; its agent ends it
  heartbeat,
};

struct Message {
  Kind kind;
  int rank = 0;
  int value = 0;
  std::string text;
};

// No method blocks, and both ends always read. `input` and `output` are acknowledged, which bounds
// the queues and keeps a stalled reader from delaying the other messages.
class MessageStream {
 public:
  // `other_end` names the peer in errors.
  MessageStream(Descriptor reader, Descriptor writer, std::string other_end);

  void send(const Message& message);
  void watch(Poller& poller, std::function<void(const Message&)> on_message);

  // Sends a heartbeat each second, and closes after `seconds` of silence. With 0, the
  // other end may be silent indefinitely.
  void allow_silence(int seconds) { allowed_silence_ = seconds; }
  Deadline next_heartbeat() const { return allowed_silence_ > 0 ? next_heartbeat_ : never; }

  void close();
  bool is_open() const { return bool(reader_); }
  bool went_silent() const { return allowed_silence_ > 0 && silent_seconds_ > allowed_silence_; }
  bool is_flushed() const { return outgoing_.empty(); }

 private:
  void receive(const std::function<void(const Message&)>& on_message);
  bool find_greeting();

  Descriptor reader_, writer_;
  std::string other_end_;
  std::string incoming_, outgoing_;
  bool greeted_ = false;
  int allowed_silence_ = 0;
  int silent_seconds_ = 0;
  Deadline next_heartbeat_;
};

}  // namespace tutti::run
