#include "lib/control/link_handshake.hpp"

#include "lib/control/transports.hpp"
#include "lib/modules/loader.hpp"
#include "transports/backlog.hpp"
#include "transports/shm/shm.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti {
namespace {

size_t index_on_host(const Roster& roster, int rank) {
  size_t index = 0;
  for (int other = 0; other < rank; ++other) {
    index += roster.card(other).host == roster.card(rank).host ? 1 : 0;
  }
  return index;
}

}  // namespace

// The kind of socket decides between the built-in transports, so shared memory is used only
// between ranks that have proved that they can pass descriptors.
LinkHandshake::LinkHandshake(Connector& connector, Traffic traffic, ReadyLink ready)
    : connector_(connector),
      context_(connector.context_),
      traffic_(traffic),
      ready_(std::move(ready)),
      is_over_tcp_(is_tcp(ready_.sockets.front().socket())),
      depth_(traffic == Traffic::collective ? context_.roster().depth() : 1) {
  const TransportChoice choice = context_.roster().transports_to(ready_.id.peer);
  untried_ = choice.modules;
  modules_left_ = untried_.size();
  if (choice.shm || choice.tcp) untried_.emplace_back(is_over_tcp_ ? tcp_name : shm_name);
  for (const ByteStream& stream : ready_.sockets) {
    sockets_.push_back(stream.socket().get());
    if (stream.tls() != nullptr && context_.settings.encryption) sessions_.push_back(stream.tls());
  }
}

pollfd LinkHandshake::entry() const {
  // The peer's descriptors stay in the socket until there is room for them, and keep it readable.
  if (lacks_descriptors_) return Task::entry();
  return module_ ? module_->entry() : ready_.sockets.front().entry(POLLIN);
}

bool LinkHandshake::advance(double time) {
  if (!connector_.is_current(traffic_, ready_.id, ready_.serial)) return true;
  lacks_descriptors_ = was_refused_ = false;
  ReadyLink result{ready_.id, ready_.serial};
  try {
    const bool is_done = try_transports(time);
    shortage_.end(time);
    if (!is_done) return false;
    log(context_.settings.verbosity, ready_.id.channel == 0 ? TUTTI_LOG_INFO : TUTTI_LOG_DEBUG,
        fmt::format("rank {} is linked to rank {} through {}", context_.rank, ready_.id.peer,
                    untried_.front()));
    if (traffic_ == Traffic::point_to_point) record_path();
    result.sockets = std::move(ready_.sockets);
    result.link = std::move(link_);
    if (depth_ > 1) result.link = with_backlog(std::move(result.link), backlog_for(depth_));
  } catch (const SystemFailure& failure) {
    if (!shortage_.should_retry(failure, time, connector_.handler_.shortage_timeout(failure)))
      throw;
    was_refused_ = failure.in_flight();
    lacks_descriptors_ = !was_refused_;
    if (was_refused_) connector_.refused_at_ = time;
    return false;
  } catch (const Failure& failure) {
    if (failure.status() == TUTTI_PEER_LOST) {
      // The lane's watchdog will find a dead peer. But a TCP connection may have been reset under
      // a live peer, so the lane then gets a link that closes at its first use.
      if (!is_over_tcp_) return true;
      result.link = make_tcp_transport()->connect({std::array{-1}});
    } else {
      // A path that has broken since the pair's first link fails only that pair's messages.
      if (ready_.serial.generation == 0) throw;
      result.problem = failure.what();
    }
  }
  connector_.deliver(traffic_, std::move(result));
  return true;
}

// Returns whether `link_` is ready for use.
bool LinkHandshake::try_transports(double time) {
  constexpr double max_test_seconds = 10;
  for (; modules_left_ > 0; --modules_left_) {
    if (!module_) {
      module_.emplace(
          ready_.sockets.front(), [this] { return connect(); },
          std::min(context_.settings.silence / 2, max_test_seconds),
          context_.roster().describe(context_.rank));
    }
    if (!module_->advance(time)) return false;
    link_ = module_->take_link();
    if (link_) return true;
    fall_back(module_->problem());
    module_.reset();
  }
  if (!link_) link_ = connect();
  return link_->join({});
}

std::unique_ptr<TransportLink> LinkHandshake::connect() {
  std::unique_ptr<Transport>& transport = connector_.transports_[untried_.front()];
  if (!transport) {
    // This rank's card has the module's path, where the settings gave one.
    const std::vector<std::string>& own = context_.roster().card(context_.rank).transports;
    transport = make_transport(*std::ranges::find(own, untried_.front(), transport_name),
                               context_.settings);
  }
  // Only the host's collectives share a window, and not on links with a backlog, since one slow
  // receiver must not block the others. Each epoch has a new window, since a peer may still be
  // reading the old one.
  const bool shares_window = traffic_ == Traffic::collective && depth_ == 1;
  const int depth_of_path = depth_for(context_.roster().delay_to(ready_.id.peer));
  const int lower = std::min(context_.rank, ready_.id.peer);
  LinkRequest request{.sockets = sockets_,
                      .window = shares_window ? connector_.epoch_ + 1 : 0,
                      .flight_bytes = depth_of_path > 1 ? max_message_bytes * 2 * depth_of_path : 0,
                      .channel = ready_.id.channel,
                      .sessions = sessions_,
                      .spread = index_on_host(context_.roster(), lower) + ready_.id.channel};
  if (sockets_.front() >= 0) return transport->connect(request);
  const InProcess in_process{ready_.sockets.front(), context_.doorbell(traffic_),
                             [this] { return is_window_in_process(); }};
  request.in_process = &in_process;
  return transport->connect(request);
}

bool LinkHandshake::is_window_in_process() const {
  const Roster& roster = context_.roster();
  for (int peer = 0; peer < roster.size(); ++peer) {
    if (peer == roster.rank || roster.is_remote(peer)) continue;
    if (!context_.service.serves(roster.card(peer)) || !roster.transports_to(peer).prefers_shm()) {
      return false;
    }
  }
  return true;
}

void LinkHandshake::fall_back(const std::string& problem) {
  const std::string name = untried_.front();
  untried_.erase(untried_.begin());
  const std::string text =
      fmt::format("{} cannot link rank {} and rank {}", name, context_.rank, ready_.id.peer);
  if (untried_.empty()) {
    throw Failure(TUTTI_SYSTEM_ERROR,
                  fmt::format("{}, and no other transport is allowed: {}", text, problem));
  }
  fallback_ = fmt::format("{} failed: {}", name, problem);
  const bool is_first = connector_.warned_of_.insert(name).second;
  log(context_.settings.verbosity, is_first ? TUTTI_LOG_WARN : TUTTI_LOG_INFO,
      fmt::format("{}, so they fall back to {}: {}", text, untried_.front(), problem));
}

void LinkHandshake::record_path() {
  LinkPath path{untried_.front(), fallback_, link_->ports()};
  for (const ByteStream& stream : ready_.sockets) {
    const std::optional<Address> near_end = local_address(stream.socket());
    const std::optional<Address> far_end = remote_address(stream.socket());
    if (near_end && far_end) path.connections.emplace_back(*near_end, *far_end);
  }
  const std::lock_guard lock(connector_.mutex_);
  connector_.paths_[ready_.id.peer] = std::move(path);
}

}  // namespace tutti
