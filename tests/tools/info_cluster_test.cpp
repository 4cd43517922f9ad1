// tutti-info cluster: its judgement of made-up clusters, and the program on simulated hosts.
#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <list>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "tests/support/hosts.hpp"
#include "tests/tools/program.hpp"
#include "tools/info/cluster/print.hpp"

namespace tutti::info::cluster {
namespace {

using Catch::Contains;
using nlohmann::json;
using testing::Folder;
using testing::Hosts;
using testing::Outcome;
using Texts = std::vector<std::string>;

constexpr double usual_rate = 1.25e9;

// Hosts n0, n1, ... of two ranks each, whose links are alike until `change` has had them.
Survey make_survey(int hosts, const std::function<void(Pair&, int, int)>& change = {}) {
  Survey survey{.profiles = std::vector<Profile>(2 * size_t(hosts))};
  for (int one = 0; one < hosts; ++one) {
    survey.hosts.push_back({fmt::format("n{}", one), {2 * one, 2 * one + 1}});
    for (int other = one; other < hosts; ++other) {
      Pair& pair = survey.pairs.emplace_back(Pair{.hosts = {one, other}, .was_tried = true});
      pair.transport = one == other ? "shm" : "tcp";
      pair.samples = {{20e-6, {usual_rate, usual_rate}}};
      if (change) change(pair, one, other);
    }
  }
  return survey;
}

// The first sample's rate from each host to each other, as a share of the usual one.
auto with_rates(const std::function<double(int from, int to)>& share) {
  return [=](Pair& pair, int one, int other) {
    if (one != other)
      pair.samples[0].rates = {usual_rate * share(one, other), usual_rate * share(other, one)};
  };
}

auto with_failures(const std::function<bool(int, int)>& fails) {
  return [=](Pair& pair, int one, int other) {
    if (fails(one, other)) pair.samples.clear();
  };
}

Texts texts_of(const Survey& survey) {
  Texts texts;
  for (const Finding& finding : judge(survey)) texts.push_back(finding.text);
  return texts;
}

TEST_CASE("the judgement tells a slow host from a slow link, and noise from both") {
  struct Case {
    const char* name;
    int hosts;
    std::function<void(Pair&, int, int)> change;
    Texts expected;  // Each finding's subject, and its text up to the colon.
  };
  const auto noise = [](int from, int to) { return 0.75 + 0.04 * ((from * 7 + to * 13) % 11); };
  const std::vector<Case> cases{
      {"one host", 1, {}, {}},
      {"all alike and slow", 5, with_rates([](int, int) { return 0.01; }), {}},
      {"noise", 32, with_rates(noise), {}},
      {"one fast link", 8, with_rates([](int a, int b) { return a + b == 1 ? 5 : 1; }), {}},
      {"a slow sample and then a good one",
       4,
       [](Pair& pair, int a, int b) {
         if (a == 1 && b == 2) pair.samples.insert(pair.samples.begin(), {9e-3, {1e6, 1e6}});
       },
       {}},
      {"later samples that had the network to themselves",
       4,
       [](Pair& pair, int a, int) {
         if (a < 2) pair.samples.push_back({1e-6, {4 * usual_rate, 4 * usual_rate}});
       },
       {}},
      {"busy CPUs",
       5,
       [](Pair& pair, int a, int b) {
         pair.samples[0].spread = 2;
         pair.samples[0].rates[0] /= a == 0 && b == 1 ? 3 : a == 2 && b == 3 ? 10 : 1;
       },
       {"rate, slow link between n2 and n3"}},
      {"one direction between two hosts",
       2,
       with_rates([](int a, int) { return a ? 0.1 : 1; }),
       {"rate, slow link between n0 and n1"}},
      {"one link of three",
       3,
       with_rates([](int a, int b) { return a + b == 3 ? 0.1 : 1; }),
       {"rate, slow link between n1 and n2"}},
      {"one host of three",
       3,
       with_rates([](int a, int b) { return a == 2 || b == 2 ? 0.1 : 1; }),
       {"rate, slow host n2"}},
      {"two hosts of four",
       4,
       with_rates([](int a, int b) { return a > 1 || b > 1 ? 0.1 : 1; }),
       {"rate, slow host n2", "rate, slow host n3"}},
      {"a host at half its speed, in noise",
       32,
       with_rates([&](int a, int b) { return noise(a, b) * (a == 9 || b == 9 ? 0.5 : 1); }),
       {"rate, slow host n9"}},
      {"a host that only receives slowly, and a link",
       6,
       with_rates([](int a, int b) { return b == 0 || (a == 4 && b == 3) ? 0.2 : 1; }),
       {"rate, slow host n0", "rate, slow link between n3 and n4"}},
      {"a host with one good link",
       5,
       with_rates([](int a, int b) { return (a == 4 || b == 4) && a + b != 4 ? 0.2 : 1; }),
       {"rate, slow links between n4 and n[1-3]"}},
      {"a rack's uplink",
       16,
       with_rates([](int a, int b) { return a / 12 == b / 12 ? 1 : 0.2; }),
       {"rate, slow links between n[12-15] and n[0-11]"}},
      {"a few more switches",
       6,
       [](Pair& pair, int, int b) { pair.samples[0].delay = b == 5 ? 100e-6 : 2e-6; },
       {}},
      {"a distant host",
       6,
       [](Pair& pair, int, int b) { pair.samples[0].delay = b == 5 ? 2e-3 : 20e-6; },
       {"delay, slow host n5"}},
      {"a host with no RDMA, whose rate is usual for TCP",
       4,
       [](Pair& pair, int a, int b) {
         if (a == b || b == 3) return;
         pair.transport = "verbs";
         pair.samples[0].rates = {10 * usual_rate, 10 * usual_rate};
       },
       {"transport, slow host n3"}},
      {"TCP within a host",
       3,
       [](Pair& pair, int a, int b) { pair.transport = a == 1 && b == 1 ? "tcp" : pair.transport; },
       {"transport, slow link within n1"}},
      {"the only pair has fallen back",
       2,
       [](Pair& pair, int a, int b) { pair.fallback = a == b ? "" : "verbs failed"; },
       {"transport, slow link between n0 and n1"}},
      {"a failed link",
       4,
       with_failures([](int a, int b) { return a == 1 && b == 3; }),
       {"connection, failed link between n1 and n3"}},
      {"a failed host",
       4,
       with_failures([](int a, int b) { return a != b && b == 3; }),
       {"connection, failed host n3"}},
  };
  for (const Case& one : cases) {
    Texts found;
    for (const Finding& finding : judge(make_survey(one.hosts, one.change)))
      found.push_back(finding.subject + ", " + finding.text.substr(0, finding.text.find(':')));
    INFO(one.name);
    CHECK(found == one.expected);
  }
}

TEST_CASE("only slow pairs are measured again, and only a host that fails with all is given up") {
  const Survey slow =
      make_survey(3, with_rates([](int a, int b) { return a == 2 && b == 1 ? 0.1 : 1; }));
  REQUIRE(find_slow_pairs(slow).size() == 1);
  CHECK(slow.pairs[find_slow_pairs(slow)[0]].hosts == std::array{1, 2});
  CHECK(texts_of(slow) == Texts{"slow link between n1 and n2: 1.0 Gbit/s from n2 to n1 and "
                                "10.0 Gbit/s back, where 10.0 Gbit/s is usual"});

  const auto hopeless = [](const std::function<bool(int, int)>& fails) {
    std::vector<int> hosts;
    for (const auto& [host, problem] : find_hopeless_hosts(make_survey(8, with_failures(fails))))
      hosts.push_back(host);
    return hosts;
  };
  CHECK(hopeless([](int a, int b) { return a != b && (a == 2 || b == 2); }) == std::vector{2});
  CHECK(hopeless([](int a, int b) { return a == 0 && b > 1; }).empty());
  CHECK(hopeless([](int, int) { return true; }).empty());
}

TEST_CASE("differences are named with their hosts, and with ranks where a host's differ") {
  Survey survey = make_survey(12, [](Pair& pair, int a, int b) {
    pair.ports = {Ports{{"eth0"}, {a == 7 ? 1500 : 9000}}, Ports{{"eth0"}, {b == 7 ? 1500 : 9000}}};
  });
  for (int rank = 0; rank < 24; ++rank) {
    survey.profiles[rank].properties = {{"tutti", rank / 2 == 0 ? "0.1.0" : "0.2.0"},
                                        {"algorithm", rank == 5 ? "ring" : "auto", true, true},
                                        {"timeout", "600", true}};
  }
  survey.profiles[8].errors = survey.profiles[9].errors = {"no such file"};
  CHECK(texts_of(survey) ==
        Texts{"error on n4: no such file", "MTU for tcp differs: 9000 on n[0-6,8-11]; 1500 on n7",
              "the setting algorithm differs, so init fails: auto on n[0-11] (ranks [0-4,6-23]); "
              "ring on n2 (rank 5)",
              "tutti differs: 0.2.0 on n[1-11]; 0.1.0 on n0"});
}

TEST_CASE("the rounds cover each pair once, and no host is in two pairs of a round") {
  for (const int hosts : {2, 3, 8, 17}) {
    Survey survey = make_survey(hosts);
    std::erase_if(survey.pairs, [](const Pair& pair) { return pair.is_local(); });
    std::vector<size_t> all(survey.pairs.size());
    std::iota(all.begin(), all.end(), 0);
    const auto rounds = schedule(survey, all);
    CHECK(std::ssize(rounds) <= hosts);
    std::vector<size_t> covered;
    for (const std::vector<size_t>& round : rounds) {
      std::set<int> busy;
      for (const size_t index : round) {
        busy.insert(survey.pairs[index].hosts.begin(), survey.pairs[index].hosts.end());
        covered.push_back(index);
      }
      CHECK(busy.size() == 2 * round.size());
    }
    std::ranges::sort(covered);
    CHECK(covered == all);
  }
}

TEST_CASE("the text for many hosts is short, and no name can break it or the JSON") {
  CHECK(fold_names(Texts{"gpu10.lab", "login", "gpu09.lab", "gpu07.lab", "r1n2", "r1n3", "r2n1"}) ==
        "login,gpu[07,09-10].lab,r1n[2-3],r2n1");
  Survey survey =
      make_survey(64, with_failures([](int a, int b) { return a % 2 == 0 && b == a + 1; }));
  survey.hosts[0].name = "bad\n\xff";
  const std::vector<Finding> findings = judge(survey);
  const Texts lines = testing::lines_of(as_text(survey, findings, false));
  CHECK(lines.size() == 3 + 64 + 2 + 16 + 1);
  CHECK(lines.back() == "and 16 more, which --json lists");
  CHECK(json::parse(as_json(survey, findings))["findings"].size() == 32);
}

// Starts the ranks as a launcher would, each with its own variables, and returns rank 0's outcome.
Outcome check_hosts(const Hosts& hosts, int count, const Texts& variables,
                    const std::string& options) {
  const Folder folder;
  std::list<testing::Script> ranks;
  for (int rank = 0; rank < std::ssize(variables); ++rank) {
    ranks.emplace_back(
        folder,
        fmt::format("TUTTI_RANK={} TUTTI_SIZE={} TUTTI_ADDRESS={}:5000 TUTTI_SECRET=sesame {} "
                    "exec tutti-info cluster {}",
                    rank, variables.size(), Hosts::ipv4(0), variables[rank], options),
        [&] { hosts.enter(rank % count); });
  }
  const Outcome first = ranks.front().finish();
  for (ranks.pop_front(); !ranks.empty(); ranks.pop_front()) {
    const Outcome other = ranks.front().finish();
    INFO(other.err);
    CHECK(other.status == 0);
    CHECK(other.out.empty());
  }
  CHECK_THAT(first.out + first.err, !Contains("sesame"));
  return first;
}

TEST_CASE("the check measures each direction on the interface in use, and names a shaped link") {
  if (!Hosts::available()) return;
  const Hosts hosts(3, 2);
  // The other links are shaped too, so that busy CPUs do not set their rate.
  for (int host = 0; host < 3; ++host) {
    hosts.run(host,
              "tc qdisc add dev eth1 root handle 1: htb default 1 && "
              "tc class add dev eth1 parent 1: classid 1:1 htb rate 200mbit quantum 1514");
  }
  hosts.run(2,
            "tc class add dev eth1 parent 1: classid 1:2 htb rate 4mbit quantum 1514 && "
            "tc filter add dev eth1 parent 1: u32 match ip dst " +
                Hosts::ipv4(1, 1) + " flowid 1:2");
  const Outcome outcome = check_hosts(hosts, 3, Texts(3, "TUTTI_INTERFACE=eth1"), "--json");
  INFO(outcome.out << outcome.err);
  CHECK(outcome.status == 3);
  const json report = json::parse(outcome.out);
  CHECK(report["version"] == 1);
  REQUIRE(report["pairs"].size() == 3);
  for (const json& pair : report["pairs"]) {
    CHECK(pair["transport"] == "tcp");
    CHECK(pair["interfaces"].dump() == R"([["eth1"],["eth1"]])");
    CHECK(pair["delay_seconds"] > 0);
  }
  const json& rates = report["pairs"][2]["bytes_per_second"];
  CHECK(rates[0] > 1e6);
  CHECK(rates[1].get<double>() == Approx(4e6 / 8).epsilon(0.8));
  // On a machine that is very busy, another link may be named as well.
  CHECK(std::ranges::any_of(report["findings"], [](const json& finding) {
    return finding["kind"].get<std::string>().starts_with("slow_") &&
           finding["subject"] == "rate" &&
           finding["text"].get<std::string>().find("from host2 to host1") != std::string::npos;
  }));
}

TEST_CASE("the check goes on past a pair that cannot connect, and settings that init refuses") {
  if (!Hosts::available()) return;
  const Hosts hosts(3);
  hosts.run(1, "ip route add blackhole " + Hosts::ipv4(2) + " && ip route add blackhole " +
                   Hosts::ipv6(2));
  hosts.run(2, "ip link set dev eth0 mtu 1400");
  // The ranks go round the hosts. So in a job's init, rank 11 would ask rank 1 for the cards.
  Texts variables{"TUTTI_SILENCE=20.0", "TUTTI_SPIN=Auto",      "TUTTI_THREADS=many",
                  "TUTTI_ENCRYPTION=0", "TUTTI_ALGORITHM=ring", "TUTTI_INTERFACE=absent0"};
  variables.resize(12);
  const Outcome outcome = check_hosts(hosts, 3, variables, "--seconds 0.01 --timeout 2");
  CHECK(outcome.status == 3);
  for (const char* phrase :
       {"12 ranks on 3 hosts", "host1  host1  shm", "host0  host2  tcp        eth0",
        "failed link between host1 and host2: host1 cannot reach host2; tried 192.0.2.3:",
        "MTU for tcp differs: 1500 on host[0-1]; 1400 on host2",
        "the setting algorithm differs, so init fails: auto on", "ring on host1 (rank 4)",
        "0 on host0 (rank 3)", "error on host2 (rank 2): the setting threads is \"many\"",
        "error on host2 (rank 5): the setting interface is \"absent0\""}) {
    CHECK_THAT(outcome.out, Contains(phrase));
  }
  CHECK_THAT(outcome.out, !Contains("silence") && !Contains("spin"));
}

TEST_CASE("the check of one sound host succeeds, and one whose init fails says why") {
  const std::string command =
      "tutti-run -n 3 tutti-info cluster --local-rank 1 --seconds 0.01 --timeout 30";
  const Outcome sound = testing::run_script(Folder(), command);
  CHECK(sound.status == 0);
  CHECK_THAT(sound.out, Contains(" shm ") && Catch::EndsWith("nothing stands out\n"));

  const Outcome split = testing::run_script(Folder(), R"(tutti-run -n 2 sh -c '
      [ $TUTTI_RANK = 0 ] && export TUTTI_TRANSPORTS=shm || export TUTTI_TRANSPORTS=tcp
      exec tutti-info cluster --seconds 0.01 --timeout 30')");
  CHECK(split.status == 3);
  CHECK_THAT(split.out, Contains("no transport joins") && Contains("transports differs: shm on"));
}

}  // namespace
}  // namespace tutti::info::cluster
