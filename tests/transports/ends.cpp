#include "tests/transports/ends.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <thread>

#include "lib/control/module_handshake.hpp"
#include "lib/modules/loader.hpp"
#include "lib/modules/regions.hpp"
#include "lib/os/clock.hpp"
#include "tests/support/handshake.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti::testing {
namespace {

// Far longer than any wait on a loaded machine, so a sleep that lasts this long missed its waking.
constexpr int timeout_ms = 30'000;

using Sockets = std::vector<std::vector<Descriptor>>;

std::array<Descriptor, 2> unix_pair() {
  std::array numbers{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, numbers.data());
  return {Descriptor(numbers[0], "socketpair"), Descriptor(numbers[1], "socketpair")};
}

// Small buffers make the kernel take large messages in pieces.
void prepare(const Descriptor& socket) {
  const int yes = 1;
  const int buffer_bytes = 96 << 10;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
}

std::array<Descriptor, 2> tcp_pair() {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0), "socket");
  Descriptor caller(socket(AF_INET, SOCK_STREAM, 0), "socket");
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof loopback;
  if (bind(listener.get(), address, length) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), address, &length) != 0 ||
      connect(caller.get(), address, length) != 0) {
    throw std::system_error(errno, std::generic_category(), "connect over loopback");
  }
  Descriptor callee(accept(listener.get(), nullptr, nullptr), "accept");
  prepare(caller);
  prepare(callee);
  return {std::move(caller), std::move(callee)};
}

std::array<Sockets, 2> make_sockets(const Scene& scene) {
  std::array<Sockets, 2> ends{Sockets(scene.links), Sockets(scene.links)};
  for (int link = 0; link < scene.links; ++link) {
    for (int connection = 0; connection < scene.subject.connections; ++connection) {
      auto pair = scene.subject.unix_sockets ? unix_pair() : tcp_pair();
      for (const int end : {0, 1}) ends[end][link].push_back(std::move(pair[end]));
    }
  }
  return ends;
}

void sleep_on(std::vector<pollfd>& entries) {
  RANK_CHECK(poll(entries.data(), entries.size(), timeout_ms) > 0, "nothing woke the sleeper");
}

}  // namespace

std::vector<std::byte> pattern(uint64_t seed, size_t size) {
  std::vector<uint64_t> words(size / sizeof(uint64_t) + 1);
  for (uint64_t& word : words) word = seed = seed * 6364136223846793005 + 1442695040888963407;
  const auto bytes = std::as_bytes(std::span(words)).first(size);
  return {bytes.begin(), bytes.end()};
}

LinkMaker link_maker_of(std::shared_ptr<Transport> built_in) {
  return [transport = std::move(built_in)](const LinkRequest& request) {
    std::unique_ptr<TransportLink> link = transport->connect(request);
    std::vector<pollfd> entries{{request.sockets.front(), POLLIN, 0}};
    while (!join_with_retries(*link)) sleep_on(entries);
    return link;
  };
}

// The sessions must outlive their links, and every end's process is short-lived.
LinkMaker link_maker_with_tls() {
  return [](LinkRequest request) {
    static std::mutex mutex;
    static auto& kept = *new std::list<TlsSession>;
    std::vector<TlsSession*> sessions;
    for (const int socket : request.sockets) {
      sockaddr_in near{}, far{};
      socklen_t length = sizeof near;
      getsockname(socket, reinterpret_cast<sockaddr*>(&near), &length);
      getpeername(socket, reinterpret_cast<sockaddr*>(&far), &length);
      const auto role =
          near.sin_port < far.sin_port ? TlsSession::Role::client : TlsSession::Role::server;
      std::unique_lock lock(mutex);
      TlsSession& tls =
          *sessions.emplace_back(&kept.emplace_back(socket, role, std::vector{psk_of("key")}, 100));
      lock.unlock();
      for (std::array<std::byte, 1> byte{}; tls.write(byte) != 1;) {
        std::vector<pollfd> entries{{socket, tls.poll_events(POLLOUT), 0}};
        sleep_on(entries);
      }
      for (std::array<std::byte, 1> byte{}; tls.read(byte) != 1;) {
        std::vector<pollfd> entries{{socket, POLLIN, 0}};
        sleep_on(entries);
      }
    }
    request.sessions = sessions;
    return make_tcp_transport()->connect(request);
  };
}

LinkMaker link_maker_of_module(std::shared_ptr<Transport> module) {
  return [module = std::move(module)](const LinkRequest& request) {
    ByteStream copy = tutti::Descriptor([&] { return dup(request.sockets.front()); });
    ModuleHandshake handshake(
        copy, [&] { return module->connect(request); }, forever, "an end");
    std::vector entries{handshake.entry()};
    while (!handshake.advance(now())) sleep_on(entries);
    std::unique_ptr<Link> link = handshake.take_link();
    RANK_CHECK(link != nullptr, "{}", handshake.problem());
    return link;
  };
}

Subject module_subject(const char* name, size_t flight_bytes) {
  const auto start = [make = load_transport(name).make] {
    return link_maker_of_module(make(module_context({})));
  };
  return {.name = name, .start = start, .flight_bytes = flight_bytes};
}

End::End(Rank& rank, const Subject& subject, Sockets sockets, uint32_t window)
    : me(rank), sockets_(std::move(sockets)) {
  // The transport is gone before its links are used, as the interface allows.
  const LinkMaker connect = subject.start();
  for (const std::vector<Descriptor>& connections : sockets_) {
    std::vector<int> numbers(connections.size());
    std::ranges::transform(connections, numbers.begin(), &Descriptor::get);
    links_.push_back(
        connect({.sockets = numbers, .window = window, .flight_bytes = subject.flight_bytes}));
  }
}

End::End(Rank& rank, const ShmOptions& options, std::vector<ByteStream> streams)
    : me(rank), streams_(std::move(streams)) {
  const auto transport = make_shm_transport(options);
  for (ByteStream& stream : streams_) {
    const InProcess thread{stream, doorbell_, [] { return true; }};
    std::unique_ptr<TransportLink> link = transport->connect({std::array{-1}, 1, &thread});
    while (!link->join({})) sched_yield();
    links_.push_back(std::move(link));
  }
}

std::unique_ptr<End> End::take_link() {
  std::unique_ptr<End> end(new End(me));
  end->sockets_.push_back(std::move(sockets_.back()));
  end->links_.push_back(std::move(links_.back()));
  sockets_.pop_back();
  links_.pop_back();
  return end;
}

void End::close() {
  for (const auto& link : links_) link->stop_reading();
  links_.clear();
  sockets_.clear();
}

bool End::sleep_until(bool receiving, const std::function<bool()>& ready) const {
  const auto look = [&] {
    for (const auto& link : links_) {
      if (link->busy()) link->flush();
    }
    return ready();
  };
  const auto any_closed = [&] { return std::ranges::any_of(links_, &Link::closed); };
  while (!any_closed()) {
    if (look()) return true;
    std::vector entries{doorbell_->entry()};
    std::vector<size_t> bounds{1};
    for (const auto& link : links_) {
      link->arm(receiving, entries);
      bounds.push_back(entries.size());
    }
    sched_yield();
    const auto busy_links = [&] { return std::ranges::count_if(links_, &Link::busy); };
    const auto were_busy = busy_links();
    const bool done = look();
    if (!done && !any_closed() && busy_links() == were_busy) sleep_on(entries);
    doorbell_->clear();
    for (size_t index = 0; index < links_.size(); ++index) {
      links_[index]->disarm(std::any_of(entries.begin() + bounds[index],
                                        entries.begin() + bounds[index + 1],
                                        [](const pollfd& entry) { return entry.revents != 0; }));
    }
    if (done) return true;
  }
  return look();
}

void End::put(size_t index, uint64_t signature, std::span<std::byte> bytes, Way way) const {
  if (way == Way::reserve) {
    std::byte* slot = link(index).reserve(bytes.size());
    std::ranges::copy(bytes, slot);
    link(index).send(signature, {slot, bytes.size()}, Lending::copy);
    RANK_CHECK(std::ranges::equal(bytes, std::span(slot, bytes.size())), "the slot changed");
  } else {
    link(index).send(signature, bytes, static_cast<Lending>(way));
  }
  if (way == Way::copy || way == Way::reserve) std::ranges::fill(bytes, std::byte{0xee});
}

void End::send(uint64_t signature, size_t size, Way way, size_t index) const {
  std::vector<std::byte> bytes = pattern(signature, size);
  RANK_CHECK(sleep_until(false, [&] { return link(index).has_room(size); }));
  put(index, signature, bytes, way);
  RANK_CHECK(sleep_until(false, [&] { return !link(index).busy(); }));
}

const std::byte* End::try_read(size_t index, std::byte* target) const {
  const Message* message = link(index).peek();
  if (message == nullptr) return nullptr;
  return message->data != nullptr ? message->data : link(index).fetch(target);
}

void End::check_and_release(size_t index, const std::byte* data, uint64_t signature,
                            size_t size) const {
  const Message& message = *link(index).peek();
  RANK_CHECK(message.signature == signature && message.size == size,
             "message {} of {} bytes, not {} of {}", signature, size, message.signature,
             message.size);
  RANK_CHECK(size == 0 || std::memcmp(data, pattern(signature, size).data(), size) == 0,
             "in message {} of {} bytes", signature, size);
  RANK_CHECK(link(index).release());
}

void End::receive(uint64_t signature, size_t size, size_t index) const {
  const std::byte* data = nullptr;
  RANK_CHECK(sleep_until(true, [&] { return (data = try_read(index, nullptr)) != nullptr; }),
             "the link closed before message {}: {}", signature, link(index).why_closed());
  check_and_release(index, data, signature, size);
}

// No event marks delivery, so this polls.
void End::finish_sending() const {
  for (const auto& link : links_) {
    while (!link->delivered()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::unique_ptr<Job> start_ends(const Scene& scene, const std::function<void(End&)>& body) {
  // Each process closes the sockets that are not its own, or no end would ever see the other close.
  std::array<Sockets, 2> sockets = make_sockets(scene);
  std::array<std::vector<ByteStream>, 2> streams;
  for (int link = 0; link < scene.links; ++link) {
    auto pair = ByteStream::pair_in_process();
    for (const int end : {0, 1}) streams[end].push_back(std::move(pair[end]));
  }
  const auto play = [&](Rank me) {
    try {
      End end = scene.threads && scene.subject.shm
                    ? End(me, *scene.subject.shm, std::move(streams[me.rank]))
                    : End(me, scene.subject, std::move(sockets[me.rank]), scene.window);
      body(end);
      end.finish_sending();
      end.close();
    } catch (const std::exception& error) {
      RANK_CHECK(false, "end {} threw: {}", me.rank, error.what());
    }
  };
  const JobOptions options{.size = scene.threads ? 1 : 2, .init = false};
  return std::make_unique<Job>(options, [&](Rank& me) {
    std::jthread other;
    if (scene.threads) other = std::jthread(play, Rank{1, 2, me.board});
    if (!scene.threads) sockets[1 - me.rank].clear();
    play({me.rank, 2, me.board});
  });
}

}  // namespace tutti::testing
