// matmul_reduce_scatter_perf: times the fused call in each mode, beside a product followed by a
// reduce-scatter, and checks that they agree.
#include <dnnl.h>
#include <fmt/format.h>
#include <tutti/fused.h>

#include <CLI/CLI.hpp>
#include <functional>
#include <random>
#include <tutti/tutti.hpp>

#include "perf/json_file.hpp"

extern "C" void omp_set_num_threads(int threads);

namespace tutti::perf {
namespace {

using Call = std::function<void()>;

struct Type {
  tutti_dtype dtype;
  size_t size;
  uint32_t one, minus_one;  // Bit patterns. Sums of ±1 are exact, so results can be compared.
};

const std::map<std::string, Type> types{{"float32", {TUTTI_FLOAT32, 4, 0x3f80'0000, 0xbf80'0000}},
                                        {"float16", {TUTTI_FLOAT16, 2, 0x3c00, 0xbc00}},
                                        {"bfloat16", {TUTTI_BFLOAT16, 2, 0x3f80, 0xbf80}},
                                        {"int8", {TUTTI_INT8, 1, 0x01, 0xff}}};

struct Flags {
  std::vector<std::string> shapes{"128x512x256", "2048x512x2048"};
  std::string type = "float32";
  size_t tiles = 0;
  bool prepared = false;
  int threads = 1;
  int iterations = 0;
  int rounds = 21;
  std::string json;
};

std::optional<std::array<size_t, 3>> parse_shape(const std::string& text) {
  const std::vector<std::string> words = CLI::detail::split(text, 'x');
  std::array<size_t, 3> lengths{};
  for (size_t index = 0; index < lengths.size(); ++index) {
    size_t& length = lengths[index];
    if (words.size() != 3 || !CLI::detail::lexical_cast(words[index], length)) return {};
    if (length == 0 || length > 1 << 20) return {};
  }
  return lengths;
}

std::vector<std::byte> random_signs(size_t count, const Type& type, std::minstd_rand& random) {
  std::vector<std::byte> bytes(count * type.size);
  for (size_t index = 0; index < count; ++index) {
    std::memcpy(&bytes[index * type.size], random() % 2 ? &type.one : &type.minus_one, type.size);
  }
  return bytes;
}

// Microseconds for each call, on the slowest rank.
double time_calls(const Comm& comm, const Call& call, int count) {
  // Warms the caches and the CPU's vector units, and wakes sleeping threads.
  for (int done = 0; done < count; ++done) call();
  comm.barrier();
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; done < count; ++done) call();
  std::array seconds{Seconds(std::chrono::steady_clock::now() - start).count() / count};
  comm.allreduce(seconds, seconds, TUTTI_MAX);
  return 1e6 * seconds[0];
}

// Microseconds per call of each variant. `apart` is the product followed by the collective.
struct Round {
  double product, collective, apart, host, direct;
};

double median(const std::vector<Round>& rounds, auto value_of) {
  std::vector<double> values;
  for (const Round& round : rounds) values.push_back(std::invoke(value_of, round));
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The two ratios are taken within each round, so a drift in the machine's speed cancels out.
Json summary(const std::vector<Round>& rounds) {
  const auto ratio = [](const Round& round) { return round.direct / round.apart; };
  const auto hidden = [](const Round& round) {
    return 100 * (round.apart - round.direct) / std::min(round.product, round.collective);
  };
  return {{"product_us", median(rounds, &Round::product)},
          {"collective_us", median(rounds, &Round::collective)},
          {"apart_us", median(rounds, &Round::apart)},
          {"host_us", median(rounds, &Round::host)},
          {"direct_us", median(rounds, &Round::direct)},
          {"ratio", median(rounds, ratio)},
          {"hidden_percent", median(rounds, hidden)}};
}

void print_row(const Json& row) {
  const auto number = [&](const char* key) { return row.at(key).get<double>(); };
  fmt::print("{:>16} {:>8} {:10.1f} {:10.1f} {:10.1f} {:10.1f} {:10.1f} {:6.3f} {:6.0f}% {}\n",
             row.at("shape").get<std::string>(), row.at("type").get<std::string>(),
             number("product_us"), number("collective_us"), number("apart_us"), number("host_us"),
             number("direct_us"), number("ratio"), number("hidden_percent"),
             row.at("right").get<bool>() ? "right" : "WRONG");
  std::fflush(stdout);
}

auto fuse(const Comm& comm) {
  tutti_fused* fused = nullptr;
  throw_if_failed(tutti_fused_create(comm.get(), nullptr, &fused));
  return std::unique_ptr<tutti_fused, decltype(&tutti_fused_destroy)>(fused, tutti_fused_destroy);
}

// Returns one row of the results.
Json measure(const Comm& comm, const Flags& flags, const std::string& shape,
             const std::string& type_name) {
  const Type& type = types.at(type_name);
  const std::array<size_t, 3> lengths = *parse_shape(shape);
  const size_t m = lengths[0], k = lengths[1], n = lengths[2];
  std::minstd_rand random(1 + comm.rank());
  const std::vector a = random_signs(m * k, type, random), b = random_signs(k * n, type, random);
  std::vector<float> product(m * n);
  std::vector<std::span<const float>> blocks;
  for (int rank = 0; rank < comm.size(); ++rank) {
    const auto [begin, end] = partition(m, comm.size(), rank);
    blocks.emplace_back(product.data() + begin * n, (end - begin) * n);
  }
  const Ins ins(blocks);
  std::vector<float> out(blocks[comm.rank()].size());

  tutti_matmul matmul{.struct_size = sizeof matmul,
                      .m = m,
                      .k = k,
                      .n = n,
                      .a = a.data(),
                      .b = b.data(),
                      .dtype = type.dtype,
                      .out_dtype = TUTTI_FLOAT32};
  tutti_weights* weights = nullptr;
  if (flags.prepared) {
    throw_if_failed(tutti_weights_create(&matmul, nullptr, &weights));
    matmul.weights = weights;
    matmul.b = nullptr;
  }
  const auto together = fuse(comm), alone = fuse(*comm.split(comm.rank()));
  const auto fused_call = [&](tutti_fused* fused, tutti_fused_mode mode, size_t tiles, float* to) {
    tutti_matmul call = matmul;
    call.mode = mode;
    call.tiles = tiles;
    call.out = to;
    return [=] { throw_if_failed(tutti_matmul_reduce_scatter(fused, &call, nullptr)); };
  };

  // If oneDNN needs its operands converted or packed, the plain product is a fused call of one tile
  // on a communicator of one rank.
  Call multiply = fused_call(alone.get(), TUTTI_FUSED_DIRECT, 1, product.data());
  if (type.dtype == TUTTI_FLOAT32 && !flags.prepared) {
    multiply = [&] {
      dnnl_sgemm('N', 'N', m, n, k, 1, reinterpret_cast<const float*>(a.data()), k,
                 reinterpret_cast<const float*>(b.data()), n, 0, product.data(), n);
    };
  }
  const Call communicate = [&] {
    if (m % comm.size() == 0) return comm.reduce_scatter(product, out);
    comm.reduce_scatterv(ins, out);
  };
  const Call apart = [&] {
    multiply();
    communicate();
  };
  const Call host = fused_call(together.get(), TUTTI_FUSED_HOST, flags.tiles, out.data());
  const Call direct = fused_call(together.get(), TUTTI_FUSED_DIRECT, flags.tiles, out.data());

  apart();
  const std::vector<float> expected = out;
  std::array<bool, 1> agree{true};
  for (const Call& call : {host, direct}) {
    std::ranges::fill(out, 0.5F);
    call();
    agree[0] = agree[0] && out == expected;
  }
  comm.allreduce(agree, agree, TUTTI_MIN);

  const int count =
      flags.iterations != 0 ? flags.iterations : 1 + int(1000 / time_calls(comm, apart, 2));
  std::vector<Round> rounds(flags.rounds);
  // A CPU is slow for a while after a pause in its vector arithmetic. So `direct` and `apart`,
  // which are compared, both run after a product, and their order alternates.
  bool direct_is_first = false;
  for (Round& round : rounds) {
    round.product = time_calls(comm, multiply, count);
    if (direct_is_first) round.direct = time_calls(comm, direct, count);
    round.apart = time_calls(comm, apart, count);
    if (!direct_is_first) round.direct = time_calls(comm, direct, count);
    round.host = time_calls(comm, host, count);
    round.collective = time_calls(comm, communicate, count);
    direct_is_first = !direct_is_first;
  }
  tutti_weights_destroy(weights);
  Json row{{"shape", shape}, {"type", type_name}, {"right", agree[0]}};
  row.update(summary(rounds));
  return row;
}

bool measure_all(const Flags& flags) {
  omp_set_num_threads(flags.threads);
  const Comm comm;
  if (comm.rank() == 0) {
    fmt::print("# {} ranks; microseconds, the median of {} rounds\n", comm.size(), flags.rounds);
    fmt::print("#{:>15} {:>8} {:>10} {:>10} {:>10} {:>10} {:>10} {:>6} {:>7} check\n", "m x k x n",
               "type", "product", "collective", "apart", "host", "direct", "ratio", "hidden");
  }
  bool right = true;
  Json rows = Json::array();
  for (const std::string& shape : flags.shapes) {
    for (const auto& [name, type] : types) {
      if (flags.type != name && flags.type != "all") continue;
      rows.push_back(measure(comm, flags, shape, name));
      right &= rows.back().at("right").get<bool>();
      if (comm.rank() == 0) print_row(rows.back());
    }
  }
  if (comm.rank() == 0 && !flags.json.empty()) {
    const dnnl_version_t& dnnl = *dnnl_version();
    const std::string version = fmt::format("{}.{}.{}", dnnl.major, dnnl.minor, dnnl.patch);
    write_json_file(
        flags.json,
        {{"versions", {{"oneDNN", version}}}, {"ranks", comm.size()}, {"results", rows}});
  }
  return right;
}

int run(int argc, char** argv) {
  Flags flags;
  const CLI::Range positive(1, 1'000'000'000);
  CLI::App app("Times and checks matmul_reduce_scatter. Start it with tutti-run.");
  app.add_option("shapes", flags.shapes, "Each as MxKxN (128x512x256 2048x512x2048)")
      ->check([](const std::string& text) {
        return parse_shape(text) ? "" : "'" + text + "' is not a shape such as 128x512x256";
      });
  app.add_option("-d,--datatype", flags.type, "The inputs' type (float32)")
      ->check(CLI::IsMember(types) | CLI::IsMember({"all"}));
  app.add_option("--tiles", flags.tiles, "Tiles in a fused call (automatic)")->check(positive);
  app.add_flag("--prepared", flags.prepared, "Prepare the weights once");
  app.add_option("--threads", flags.threads, "Threads for each rank's products (1)")
      ->check(CLI::Range(1, 1024));
  app.add_option("-n,--iters", flags.iterations, "Calls in a round (enough for 1 ms)")
      ->check(positive);
  app.add_option("--rounds", flags.rounds, "Rounds for each variant (21)")->check(positive);
  app.add_option("-J,--json", flags.json, "Also write the results to this file");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return measure_all(flags) ? 0 : 1;
}

}  // namespace
}  // namespace tutti::perf

int main(int argc, char** argv) try {
  return tutti::perf::run(argc, argv);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
