// Bad arguments and settings, labels, messages on stderr, and the calls that need no communicator.
#include <array>
#include <catch2/catch.hpp>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <regex>

#include "tests/support/trial.hpp"

// Checks that `call` returns TUTTI_INVALID_ARGUMENT, and that the error text has each further
// argument as a whole word.
#define REFUSED(call, ...) check_refusal({__FILE__, __LINE__, #call}, call, {__VA_ARGS__})

namespace tutti::testing {
namespace {

void check_refusal(const CheckSite& site, tutti_status status,
                   std::initializer_list<std::string> words) {
  check_status(site, status, TUTTI_INVALID_ARGUMENT, {});
  for (const std::string& word : words) {
    if (!std::regex_search(tutti_last_error(), std::regex("\\b" + word + "\\b"))) {
      fail_rank(site, fmt::format("to name \"{}\", not: {}", word, tutti_last_error()));
    }
  }
}

// Only rank 0 makes the bad calls, so the job would fail if any of them counted as a call.
void refuse_on_rank_0(const std::function<void(tutti_comm*, float*, float*)>& bad_calls) {
  run({}, [&](Rank& me) {
    std::array<float, 16> in{};
    std::array<float, 16> out{};
    if (me.rank == 0) bad_calls(me.comm, in.data(), out.data());
    RANK_OK(tutti_comm_status(me.comm));
    check(me, {.count = 100});
  });
}

void run_alone(const RankFunction& body) { run({.size = 1, .init = false}, body); }

constexpr tutti_dtype f32 = TUTTI_FLOAT32;

TEST_CASE("a collective's bad argument is named, and the communicator stays usable") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float* out) {
    REFUSED(tutti_allreduce(nullptr, in, out, 4, f32, TUTTI_SUM, nullptr, nullptr), "comm");
    REFUSED(tutti_barrier(nullptr, nullptr, nullptr), "comm");
    REFUSED(tutti_allreduce(comm, nullptr, out, 4, f32, TUTTI_SUM, nullptr, nullptr), "in");
    REFUSED(tutti_allreduce(comm, in, nullptr, 4, f32, TUTTI_SUM, nullptr, nullptr), "out");
    REFUSED(tutti_broadcast(comm, nullptr, out, 4, f32, 0, nullptr, nullptr), "in");
    REFUSED(tutti_gather(comm, in, nullptr, 4, f32, 0, nullptr, nullptr), "out");
    for (int bad : {-1, 17, 1000}) {
      REFUSED(tutti_allgather(comm, in, out, 4, tutti_dtype(bad), nullptr, nullptr), "dtype");
      REFUSED(tutti_allreduce(comm, in, out, 4, f32, tutti_op(bad), nullptr, nullptr), "op");
    }
    for (int root : {-1, 2}) {
      REFUSED(tutti_reduce(comm, in, out, 4, f32, TUTTI_SUM, root, nullptr, nullptr), "root");
      REFUSED(tutti_broadcast(comm, in, out, 4, f32, root, nullptr, nullptr), "root");
      REFUSED(tutti_gather(comm, in, out, 4, f32, root, nullptr, nullptr), "root");
      REFUSED(tutti_scatter(comm, in, out, 4, f32, root, nullptr, nullptr), "root");
    }
    RANK_FAILS(tutti_allreduce(comm, in, out, 4, f32, TUTTI_BXOR, nullptr, nullptr),
               TUTTI_UNSUPPORTED, "float32", "bxor");
    RANK_FAILS(tutti_allreduce(comm, in, out, 4, TUTTI_BOOL, TUTTI_AVG, nullptr, nullptr),
               TUTTI_UNSUPPORTED, "bool", "avg");
  });
}

TEST_CASE("a count whose bytes overflow is refused") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float* out) {
    // In bytes, the second count wraps around to 4. The alltoall's count below overflows only when
    // it is multiplied by the two ranks.
    for (size_t count : {SIZE_MAX, SIZE_MAX / 4 + 2}) {
      REFUSED(tutti_allreduce(comm, in, out, count, f32, TUTTI_SUM, nullptr, nullptr), "count");
      REFUSED(tutti_send(comm, in, count, f32, 1, 0, nullptr, nullptr), "count");
      const std::array<void*, 2> outs{out, out + 8};
      const std::array<size_t, 2> counts{4, count};
      REFUSED(tutti_allgatherv(comm, in, 4, outs.data(), counts.data(), f32, nullptr, nullptr),
              "out_counts");
    }
    REFUSED(tutti_alltoall(comm, in, out, SIZE_MAX / 8 + 2, f32, nullptr, nullptr), "count");
  });
}

TEST_CASE("buffers that overlap other than in place are refused") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float* out) {
    REFUSED(tutti_allreduce(comm, in, in + 3, 4, f32, TUTTI_SUM, nullptr, nullptr), "in", "out");
    REFUSED(tutti_allreduce(comm, in + 1, in, 4, f32, TUTTI_SUM, nullptr, nullptr), "in", "out");
    REFUSED(tutti_allgather(comm, out + 4, out, 4, f32, nullptr, nullptr), "in", "out");
    REFUSED(tutti_reduce_scatter(comm, in, in + 4, 4, f32, TUTTI_SUM, nullptr, nullptr), "out");
    REFUSED(tutti_alltoall(comm, in, in + 4, 4, f32, nullptr, nullptr), "in", "out");
    const std::array<void*, 2> outs{out, out + 3};
    const std::array<size_t, 2> counts{4, 4};
    REFUSED(tutti_allgatherv(comm, in, 4, outs.data(), counts.data(), f32, nullptr, nullptr),
            "outs");
  });
}

TEST_CASE("a v collective's bad argument is named") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float* out) {
    const std::array<const void*, 2> ins{in, in + 4};
    const std::array<void*, 2> outs{out, out + 4};
    const std::array<void*, 2> hole{out, nullptr};
    const std::array<size_t, 2> four{4, 4};
    const auto alltoallv = [&](auto... arrays) {
      return tutti_alltoallv(comm, arrays..., f32, nullptr, nullptr);
    };
    REFUSED(alltoallv(nullptr, four.data(), outs.data(), four.data()), "ins");
    REFUSED(alltoallv(ins.data(), nullptr, outs.data(), four.data()), "in_counts");
    REFUSED(alltoallv(ins.data(), four.data(), nullptr, four.data()), "outs");
    REFUSED(alltoallv(ins.data(), four.data(), outs.data(), nullptr), "out_counts");
    REFUSED(alltoallv(ins.data(), four.data(), hole.data(), four.data()), "outs");
    REFUSED(tutti_allgatherv(comm, in, 3, outs.data(), four.data(), f32, nullptr, nullptr),
            "in_count", "out_counts");
    REFUSED(tutti_scatterv(comm, ins.data(), four.data(), out, 3, f32, 0, nullptr, nullptr),
            "in_counts", "out_count");
  });
}

TEST_CASE("a bad peer is refused, and so is a blocking send to oneself") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float* out) {
    size_t count = 0;
    tutti_dtype dtype = f32;
    for (int peer : {-1, 2}) {
      REFUSED(tutti_send(comm, in, 4, f32, peer, 0, nullptr, nullptr), "peer");
      REFUSED(tutti_recv(comm, out, 4, f32, peer, 0, nullptr, nullptr), "peer");
      REFUSED(tutti_probe(comm, &count, &dtype, peer, 0, nullptr, nullptr), "peer");
    }
    REFUSED(tutti_send(comm, in, 4, f32, 0, 0, nullptr, nullptr), "blocking");
    REFUSED(tutti_send(comm, nullptr, 4, f32, 1, 0, nullptr, nullptr), "in");
    REFUSED(tutti_recv(comm, nullptr, 4, f32, 1, 0, nullptr, nullptr), "out");
    REFUSED(tutti_probe(comm, nullptr, &dtype, 1, 0, nullptr, nullptr), "count");
  });
}

TEST_CASE("a bad option is named") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float* out) {
    constexpr size_t size = sizeof(tutti_options);
    const auto allreduce = [&](const tutti_options& options, tutti_dtype dtype = f32,
                               tutti_op op = TUTTI_SUM, tutti_work** work = nullptr) {
      return tutti_allreduce(comm, in, out, 4, dtype, op, &options, work);
    };
    REFUSED(allreduce({.struct_size = 1}), "struct_size");
    REFUSED(allreduce({.struct_size = size, .timeout = -1}), "timeout");
    REFUSED(allreduce({.struct_size = size, .timeout = NAN}), "timeout");
    REFUSED(allreduce({.struct_size = size, .memory = tutti_memory(9)}), "memory");
    REFUSED(allreduce({.struct_size = size, .flags = 1U << 20}), "flags");
    const std::string label(TUTTI_LABEL_MAX + 1, 'x');
    REFUSED(allreduce({.struct_size = size, .label = label.c_str()}), "label");
    const tutti_options halved{.struct_size = size, .flags = TUTTI_USE_FACTOR, .factor = 0.5};
    RANK_FAILS(allreduce(halved, TUTTI_INT32), TUTTI_UNSUPPORTED, "factor");
    RANK_FAILS(allreduce(halved, f32, TUTTI_MAX), TUTTI_UNSUPPORTED, "factor");
    const tutti_options scaled{.struct_size = size, .scalar = in};
    RANK_FAILS(allreduce(scaled, f32, TUTTI_AVG), TUTTI_UNSUPPORTED, "scalar");
    RANK_FAILS(allreduce(scaled, TUTTI_BOOL), TUTTI_UNSUPPORTED, "scalar");
    RANK_FAILS(tutti_send(comm, in, 1, f32, 1, 0, &scaled, nullptr), TUTTI_UNSUPPORTED, "scalar");
    REFUSED(allreduce({.struct_size = size, .flags = TUTTI_USE_FACTOR, .scalar = in}), "both");
    REFUSED(allreduce({.struct_size = size, .scalar = in, .scalar_memory = TUTTI_MEMORY_CUDA}),
            "the buffers do not");
    REFUSED(allreduce({.struct_size = size, .reserved = 1}), "reserved");
    // The status depends on the machine: with no GPU the call is unsupported, and with one the
    // buffer is of the wrong kind.
    RANK_CHECK(allreduce({.struct_size = size, .memory = TUTTI_MEMORY_CUDA}) != TUTTI_OK &&
               contains(tutti_last_error(), "CUDA memory"));

    tutti_comm* other = nullptr;
    tutti_batch* batch = nullptr;
    tutti_work* work = nullptr;
    RANK_OK(tutti_batch_create(comm, &batch));
    REFUSED(allreduce({.struct_size = size, .batch = batch}, f32, TUTTI_SUM, &work), "work");
    RANK_OK(tutti_comm_init_all(nullptr, 1, &other));
    const tutti_options batched{.struct_size = size, .batch = batch};
    REFUSED(tutti_barrier(other, &batched, nullptr), "batch");
    RANK_OK(tutti_comm_destroy(other));
    RANK_OK(tutti_batch_destroy(batch));
  });
}

TEST_CASE("the other calls name a bad argument too") {
  refuse_on_rank_0([](tutti_comm* comm, float* in, float*) {
    const ConfigPointer config = make_config({});
    int done = 0;
    size_t edge = 0;
    REFUSED(tutti_config_create(nullptr), "config");
    REFUSED(tutti_config_set(nullptr, "rank", "0"), "config");
    REFUSED(tutti_config_set(config.get(), nullptr, "0"), "key");
    REFUSED(tutti_config_set(config.get(), "rank", nullptr), "value");
    const tutti_store empty{sizeof empty};
    REFUSED(tutti_config_set_store(config.get(), &empty), "store");
    REFUSED(tutti_ticket_create(nullptr, nullptr, TUTTI_TICKET_SIZE), "ticket");
    REFUSED(tutti_comm_init(nullptr, nullptr), "comm");
    tutti_comm* none = nullptr;
    REFUSED(tutti_comm_init_all(nullptr, 0, &none), "size");
    REFUSED(tutti_comm_init_all(nullptr, 2, nullptr), "comms");
    REFUSED(tutti_comm_split(comm, 0, 0, nullptr, nullptr), "part");
    REFUSED(tutti_comm_status(nullptr), "comm");
    REFUSED(tutti_comm_active(comm, nullptr), "mask");
    REFUSED(tutti_comm_on_abort(comm, nullptr, nullptr), "callback");
    REFUSED(tutti_mem_alloc(8, nullptr), "memory");
    REFUSED(tutti_mem_free(in), "memory");
    REFUSED(tutti_mem_register(nullptr, 8, TUTTI_MEMORY_HOST), "memory");
    REFUSED(tutti_mem_register(in, 8, tutti_memory(9)), "kind");
    REFUSED(tutti_work_test(nullptr, &done), "work");
    REFUSED(tutti_work_wait(nullptr), "work");
    REFUSED(tutti_batch_create(comm, nullptr), "batch");
    REFUSED(tutti_batch_post(nullptr, nullptr), "batch");
    REFUSED(tutti_partition(8, 0, 0, &edge, &edge), "parts");
    REFUSED(tutti_partition(8, 2, 2, &edge, &edge), "index");
    REFUSED(tutti_partition(8, 2, 0, nullptr, &edge), "begin");

    tutti_work* work = nullptr;
    RANK_OK(tutti_send(comm, nullptr, 0, f32, 0, 0, nullptr, &work));
    REFUSED(tutti_work_test(work, nullptr), "done");
    REFUSED(tutti_work_wait_for(work, NAN, &done), "seconds");
    REFUSED(tutti_work_on_done(work, nullptr, nullptr), "callback");
    RANK_OK(tutti_recv(comm, nullptr, 0, f32, 0, 0, nullptr, nullptr));
    RANK_OK(finish(work));
  });
}

TEST_CASE("labels must agree, and an error quotes them") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      const Trial trial(me.comm, {.count = 6});
      std::string label(TUTTI_LABEL_MAX, 'x');
      tutti_work* work = nullptr;
      RANK_OK(trial.post(&work, {.label = label.c_str()}));
      label.assign(label.size(), static_cast<char>('a' + me.rank));  // tutti has copied the label.
      RANK_OK(finish(work));
      trial.verify();
      me.meet("agreed");
      RANK_FAILS(trial.post(nullptr, {.label = me.rank == 0 ? "weight {}" : "bias %s"}),
                 TUTTI_MISMATCH, "weight {}", "bias %s");
      RANK_FAILS(trial.post(), TUTTI_MISMATCH, "failed earlier:", "bias %s");
    });
  }
}

TEST_CASE("a bad setting's error lists the valid choices, and case and spaces do not matter") {
  run_alone([](Rank&) {
    const ConfigPointer config =
        make_config({{"transports", " TCP , shm"}, {"algorithm", "Ring "}});
    const auto set = [&](const char* key, const char* value) {
      return tutti_config_set(config.get(), key, value);
    };
    REFUSED(set("timeuot", "5"), "timeuot", "timeout");
    REFUSED(set("algorithm", "spiral"), "algorithm", "spiral", "ring", "halving");
    REFUSED(set("transports", "shm,pigeon"), "transports", "pigeon", "tcp");
    REFUSED(set("log", "loud"), "log", "loud", "warn");
    for (const char* bad : {"soon", "-1", "nan", "5 x"}) REFUSED(set("timeout", bad), "timeout");
    for (const char* bad : {"-1", "1.5", "99999999999"}) REFUSED(set("rank", bad), "rank");
    REFUSED(set("size", "0"), "size");
    REFUSED(set("reproducible", "maybe"), "reproducible");
    REFUSED(set("address", "127.0.0.1:99999"), "address");
    RANK_OK(set("timeout", "inf"));

    tutti_comm* comm = nullptr;
    const Settings beyond{{"rank", "2"}, {"size", "2"}, {"address", ReservedPort().address()}};
    REFUSED(tutti_comm_init(make_config(beyond).get(), &comm), "rank", "size");
    REFUSED(tutti_comm_init(make_config({{"rank", "0"}, {"size", "2"}}).get(), &comm), "address");
  });
}

TEST_CASE("environment variables give the settings, and the config overrides them") {
  run({.init = false}, [](Rank& me) {
    setenv("TUTTI_ADDRESS", me.settings["address"].c_str(), 1);
    setenv("TUTTI_SIZE", "2", 1);
    setenv("TUTTI_RANK", std::to_string(1 - me.rank).c_str(), 1);
    setenv("TUTTI_ALGORITHM", "spiral", 1);
    REFUSED(tutti_comm_init(nullptr, &me.comm), "TUTTI_ALGORITHM", "spiral");
    setenv("TUTTI_ALGORITHM", me.rank == 0 ? "ring" : "tree", 1);
    me.settings = {{"rank", std::to_string(me.rank)}, {"algorithm", "direct"}};
    RANK_OK(me.init());
    RANK_CHECK(tutti_comm_rank(me.comm) == me.rank && tutti_comm_size(me.comm) == 2);
    check(me, {});
  });
}

TEST_CASE("an unknown variable gets one warning, with the nearest name") {
  Job job({.size = 1, .init = false}, [](Rank& me) {
    setenv("TUTTI_TIMOUT", "5", 1);
    for (int round = 0; round < 2; ++round) {
      RANK_OK(me.init());
      RANK_OK(me.destroy());
    }
  });
  job.finish();
  const std::string output = job.output(0);
  CHECK_THAT(output, Catch::Contains("TUTTI_TIMOUT") && Catch::Contains("TUTTI_TIMEOUT"));
  CHECK(std::ranges::count(output, '\n') == 1);
}

TEST_CASE("the log callback takes the messages off stderr") {
  Job job({.settings = {{"log", "debug"}}, .init = false}, [](Rank& me) {
    const auto record = [](void* rank, tutti_log_level level, const char* text) {
      static_cast<Rank*>(rank)->signal(level == TUTTI_LOG_WARN ? "warning" : "other", text);
    };
    RANK_OK(tutti_set_log_callback(record, &me));
    setenv("TUTTI_TIMOUT", "5", 1);
    RANK_OK(me.init());
    RANK_OK(me.destroy());
    RANK_OK(tutti_set_log_callback(nullptr, nullptr));
    if (me.rank == 0) return;
    me.settings = {{"log", "debug"}};
    clearenv();
    RANK_OK(me.init());
  });
  job.finish();
  CHECK_THAT(job.await("warning"), Catch::Contains("TUTTI_TIMOUT"));
  CHECK(!job.await("other").empty());
  CHECK(job.output(0).empty());
  CHECK(!job.output(1).empty());
}

TEST_CASE("a job that goes well writes nothing") {
  Job job({}, [](Rank& me) { check(me, {.count = 100'000}); });
  job.finish();
  CHECK(job.output(0).empty());
  CHECK(job.output(1).empty());
}

TEST_CASE("a partition's sizes differ by at most one, larger first") {
  run_alone([](Rank&) {
    for (size_t count : {size_t{0}, size_t{1}, size_t{7}, size_t{8}, size_t{2000}, SIZE_MAX}) {
      for (int parts : {1, 2, 3, 8, 9}) {
        size_t covered = 0;
        for (int index = 0; index < parts; ++index) {
          size_t begin = 0;
          size_t end = 0;
          RANK_OK(tutti_partition(count, parts, index, &begin, &end));
          RANK_CHECK(begin == covered);
          covered += count / parts + (static_cast<size_t>(index) < count % parts ? 1 : 0);
          RANK_CHECK(end == covered);
        }
      }
    }
  });
}

TEST_CASE("the version is the project's") {
  run_alone([](Rank&) { RANK_CHECK(std::string_view(tutti_version()) == PROJECT_VERSION); });
}

TEST_CASE("a rank that fails a check, crashes or hangs fails its test") {
  const JobOptions job{.init = false, .deadline = std::chrono::seconds(60)};
  const auto with_rank_1 = [](auto fault) {
    return [=](Rank& me) { me.rank == 1 ? fault() : void(me.await("never")); };
  };
  CHECK_THROWS_WITH(run(job, with_rank_1([] { RANK_CHECK(false, "the {}", "detail"); })),
                    Catch::Contains("the detail"));
  CHECK_THROWS_WITH(run(job, with_rank_1([] { raise(SIGTERM); })), Catch::Contains("signal 15"));
  CHECK_THROWS_WITH(run({.init = false, .deadline = {}}, with_rank_1([] {})),
                    Catch::Contains("deadline"));
}

}  // namespace
}  // namespace tutti::testing
