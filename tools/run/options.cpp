// The table of options, and its reader. No library reads mpirun's grammar, in which a long name has
// one dash or two and an option may take two words.
#include "tools/run/options.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "tools/run/text.hpp"

namespace tutti::run {
namespace {

// The option as it was typed, and then its values.
using Words = const std::vector<std::string>&;

struct Option {
  std::string names;               // without dashes, and with spaces between them
  std::string values;              // a word for each value
  std::string meaning;             // for --help, which leaves out an option that has none
  void (*apply)(Options&, Words);  // null if the option is refused; `meaning` then says why
  bool repeats = false;
};

int parse_ranks(const std::string& text) {
  return parse_number(text, "number of ranks", 1, max_ranks);
}
int parse_cpus(const std::string& text) { return parse_number(text, "number of CPUs", 1, 1 << 16); }

void ignore(Options& options, Words words) { options.ignored.push_back(words[0]); }
void is_default(Options& /*options*/, Words /*words*/) {}
void show_help(Options& options, Words words);

void limit_per_host(Options& options, int ranks) {
  options.placement.per_host = ranks;
  options.placement.oversubscribe = false;
}

void add_hosts(Options& options, Words words) {
  if (!options.hosts) options.hosts.emplace();
  for (const HostEntry& entry : parse_hosts(words[1]).entries)
    options.hosts->entries.push_back(entry);
}

void add_variables(Options& options, Words words) {
  for (const std::string& name : split(words[1], ',')) options.variables.push_back(name);
}

// MPICH takes NAME=VALUE as well as NAME VALUE.
void assign_variable(Options& options, Words words) {
  options.variables.push_back(words.size() == 2 ? words[1] : words[1] + "=" + words[2]);
}

// "UNIT[:COUNT]" in MPICH, and "UNIT[:MODIFIER,...]" in Open MPI.
void bind_to(Options& options, Words words) {
  std::string text = lower_case(words[1]);
  std::ranges::replace(text, ',', ':');
  const std::vector<std::string> parts = split(text, ':');
  const std::optional<Unit> unit = parts.empty() ? std::nullopt : unit_named(parts[0]);
  if (!unit) {
    refuse("{:?} is none of share, none, hwthread, core, l2cache, l3cache, numa and socket",
           words[1]);
  }
  options.job.binding.unit = *unit;
  for (const std::string& part : std::span(parts).subspan(1)) {
    if (part != "overload-allowed" && part != "if-supported")
      options.job.binding.count = parse_cpus(part);
  }
}

// "[ppr:RANKS:]OBJECT[:MODIFIER,...]"
void map_by(Options& options, Words words) {
  std::string text = lower_case(words[1]);
  std::ranges::replace(text, ',', ':');
  std::vector<std::string> parts = split(text, ':');
  // Open MPI 5 takes modifiers alone, after a colon.
  if (text.starts_with(':') || parts.empty()) parts.insert(parts.begin(), "slot");
  options.placement.mapping = parts[0] == "node" ? Order::by_node : Order::by_slot;
  if (parts[0] == "ppr") {
    if (parts.size() < 3 || parts[2] != "node") {
      refuse("ranks are counted for each host here; use ppr:N:node");
    }
    limit_per_host(options, parse_ranks(parts[1]));
    parts.erase(parts.begin(), parts.begin() + 2);
  } else if (const std::optional<Unit> unit = unit_named(parts[0])) {
    options.job.binding.spread = *unit > Unit::core;
  } else if (parts[0] != "slot" && parts[0] != "node") {
    refuse("{:?} is none of slot, node, ppr:N:node, core, numa and socket", words[1]);
  }
  for (const std::string& part : std::span(parts).subspan(1)) {
    if (part.starts_with("pe=")) {
      options.cpus_per_rank = parse_cpus(part.substr(3));
    } else if (part == "span") {
      options.placement.mapping = Order::by_node;
      options.placement.ranking = options.placement.ranking.value_or(Order::by_slot);
    } else if (part == "nooversubscribe" || part == "nolocal") {
      options.placement.oversubscribe &= part != "nooversubscribe";
      options.avoids_this_host |= part == "nolocal";
    } else if (part != "oversubscribe") {
      options.ignored.push_back(fmt::format("{} :{}", words[0], part));
    }
  }
}

void rank_by(Options& options, Words words) {
  const std::string order = lower_case(words[1]);
  if (order != "node" && order != "slot" && order != "fill" && !unit_named(order)) {
    refuse("{:?} is neither slot nor node", words[1]);
  }
  options.placement.ranking = order == "node" ? Order::by_node : Order::by_slot;
  if (unit_named(order) > Unit::core) ignore(options, words);  // neighbours get neighbouring CPUs
}

void set_mca(Options& options, Words words) {
  const std::string &key = words[1], &value = words[2];
  if (key == "plm_rsh_agent" || key == "plm_ssh_agent" || key == "orte_rsh_agent") {
    options.ssh = value.substr(0, value.find(" : "));  // the first of several choices
  } else if (key == "plm_rsh_args" || key == "plm_ssh_args") {
    options.ssh_arguments = " " + value;
  } else if (key == "btl_tcp_if_include") {
    options.variables.push_back("TUTTI_INTERFACE=" + value);
  } else {
    options.ignored.push_back(fmt::format("{} {}", words[0], key));
  }
}

void set_launcher(Options& options, Words words) {
  if (words[1] == "ssh" || words[1] == "rsh") {
    options.ssh = options.ssh.value_or(words[1]);
  } else if (words[1] != "slurm") {
    refuse("{:?} is none of ssh, rsh and slurm; --ssh takes any other command", words[1]);
  }
}

// clang-format off
const std::vector<Option>& option_table() {
  static const std::vector<Option> table{
    {"n np c", "N", "the number of ranks (the hosts' slots)",
     [](Options& o, Words w) { o.placement.size = parse_ranks(w[1]); }},
    {"H host hosts", "a:4,b:4", "hosts and their slots (the allocation's, or this one)", add_hosts, true},
    {"f hostfile machinefile", "FILE", "hosts from a file",
     [](Options& o, Words w) { o.hostfile = read_hostfile(w[1]); }},
    {"N npernode", "N", "N ranks on each host, and no more",
     [](Options& o, Words w) { limit_per_host(o, parse_ranks(w[1])); }},
    {"ppn perhost nproc-per-node nproc_per_node", "N", "N slots on each host",
     [](Options& o, Words w) { o.placement.per_host = parse_ranks(w[1]); }},
    {"map-by", "slot|node|ppr:N:node", "fill each host in turn, or deal the ranks out (slot)", map_by},
    {"rank-by", "slot|node", "the order in which the ranks are numbered", rank_by},
    {"nolocal skip-launch-node", "", "run no rank on this host",
     [](Options& o, Words) { o.avoids_this_host = true; }},
    {"nooversubscribe", "", "refuse more ranks than slots",
     [](Options& o, Words) { o.placement.oversubscribe = false; }},
    {"bind bind-to", "share|none|core|socket|...", "how ranks are bound to CPUs (share)", bind_to},
    {"x", "NAME[=VALUE]", "a variable for every rank",
     [](Options& o, Words w) { o.variables.push_back(w[1]); }, true},
    {"genv env", "NAME VALUE", "the same", assign_variable, true},
    {"genvlist envlist", "NAME,NAME", "the same", add_variables, true},
    {"genvall envall", "", "pass all variables to the other hosts",
     [](Options& o, Words) { o.forwarding = Forwarding::all; }},
    {"wdir wd", "FOLDER", "the ranks' working directory (this one)",
     [](Options& o, Words w) { o.job.directory = w[1]; }},
    {"l tag tag-output prepend-rank", "", "begin each line of output with its rank",
     [](Options& o, Words) { o.job.tag = true; }},
    {"display-map", "", "print each host's ranks", [](Options& o, Words) { o.shows_map = true; }},
    {"report-bindings", "", "print each rank's CPUs",
     [](Options& o, Words) { o.job.binding.report = true; }},
    {"timeout", "SECONDS", "end the job after this long",
     [](Options& o, Words w) { o.job.timeout = parse_number(w[1], "number of seconds", 0, 1'000'000'000); }},
    {"grace", "SECONDS", "how long ranks may go on after a failure or a signal (2)",
     [](Options& o, Words w) { o.job.grace = parse_number(w[1], "number of seconds", 0.0, 86400.0); }},
    {"restart", "N", "go on without a failed rank, and replace it up to N times",
     [](Options& o, Words w) { o.job.restarts = parse_number(w[1], "number", 0, 1'000'000); }},
    {"ssh launcher-exec bootstrap-exec", "COMMAND", "the command that reaches another host (ssh)",
     [](Options& o, Words w) { o.ssh = w[1]; }},
    {"remote-path", "PATH", "where tutti-run lies on the other hosts (as here)",
     [](Options& o, Words w) { o.job.agent = w[1]; }},
    {"address", "HOST", "where the other hosts reach rank 0's (found)",
     [](Options& o, Words w) { o.job.address = w[1]; }},
    {"iface", "NAME", "the network interface, as TUTTI_INTERFACE",
     [](Options& o, Words w) { o.variables.push_back("TUTTI_INTERFACE=" + w[1]); }},
    {"silence", "SECONDS", "after this long a silent host is lost (60)",
     [](Options& o, Words w) { o.job.silence = parse_number(w[1], "number of seconds", 2, 86400); }},
    {"V version", "", "print the version",
     [](Options& o, Words) { o.answer = "tutti-run " TUTTI_VERSION "\n"; }},
    {"h help", "", "print this text", show_help},

    // Older and rarer ways to say the above.
    {"pernode", "", "", [](Options& o, Words) { limit_per_host(o, 1); }},
    {"bynode", "", "", [](Options& o, Words) { o.placement.mapping = Order::by_node; }},
    {"byslot bycore", "", "", [](Options& o, Words) { o.placement.mapping = Order::by_slot; }},
    {"bind-to-core", "", "", [](Options& o, Words) { o.job.binding.unit = Unit::core; }},
    {"bind-to-socket", "", "", [](Options& o, Words) { o.job.binding.unit = Unit::socket; }},
    {"bind-to-none", "", "", [](Options& o, Words) { o.job.binding.unit = Unit::none; }},
    {"cpus-per-proc cpus-per-rank", "N", "",
     [](Options& o, Words w) { o.cpus_per_rank = parse_cpus(w[1]); }},
    {"use-hwthread-cpus", "", "", [](Options& o, Words) { o.cpu = Unit::hwthread; }},
    {"mca gmca omca prtemca pmixmca", "KEY VALUE", "", set_mca, true},
    {"launcher bootstrap", "NAME", "", set_launcher},
    {"allow-run-as-root oversubscribe q quiet noprefix disable-x standalone", "", "", is_default},

    // The job runs the same without these.
    {"v verbose d debug-daemons debug-devel leave-session-attached display-allocation "
     "display-topo display-devel-map show-progress report-state-on-timeout get-stack-traces "
     "timestamp-output print-all-exitcodes print-rank-map enable-x genvnone envnone novm "
     "do-not-resolve disable-hostname-propagation", "", "", ignore},
    {"prefix am tune default-hostfile rmk demux topolib membind usize prepend-pattern localhost "
     "display", "VALUE", "", ignore, true},

    // The job would run otherwise than was asked for.
    {"app configfile", "", "all ranks run one program, which can look at $RANK", nullptr},
    {"rf rankfile", "", "list a host for each rank in --hostfile, and use --bind-to", nullptr},
    {"cpu-set cpu-list", "", "start tutti-run under taskset, whose CPUs it divides", nullptr},
    {"npersocket", "", "ranks are counted for each host here; use -N", nullptr},
    {"output-filename outfile-pattern errfile-pattern merge-stderr-to-stdout xml xml-file xterm", "",
     "redirect the output in the shell, and tell the ranks apart with --tag", nullptr},
    {"stdin", "", "rank 0 reads stdin", nullptr},
    {"s preload-binary preload-files", "", "no file is copied to the other hosts", nullptr},
    {"path", "", "give the program's path, or use -x PATH", nullptr},
    {"gpus-per-proc", "", "each rank picks its GPU, for example by $LOCAL_RANK", nullptr},
    {"enable-recovery continuous max-restarts disable-auto-cleanup", "", "use --restart N", nullptr},
    {"nnodes node-rank node_rank master-addr master_addr master-port master_port rdzv-endpoint "
     "rdzv_endpoint", "", "one tutti-run starts the ranks of all hosts; use --hosts", nullptr},
  };
  return table;
}
// clang-format on

void show_help(Options& options, Words /*words*/) {
  options.answer = "Starts the ranks of a job: tutti-run [OPTIONS] PROGRAM [ARGUMENTS]\n\n";
  for (const Option& option : option_table()) {
    if (option.apply == nullptr || option.meaning.empty()) continue;
    std::vector<std::string> names = split(option.names, ' ');
    for (std::string& name : names) name.insert(0, name.size() == 1 ? "-" : "--");
    options.answer += fmt::format("  {}{}{}\n      {}\n", fmt::join(names, ", "),
                                  option.values.empty() ? "" : " ", option.values, option.meaning);
  }
  options.answer +=
      "\nEach option takes one dash or two. Most others of mpirun and mpiexec are read too.\n";
}

const Option* find_option(const std::string& word) {
  const std::string name = word.substr(word.starts_with("--") ? 2 : 1);
  for (const Option& option : option_table()) {
    if (std::ranges::count(split(option.names, ' '), name) > 0) return &option;
  }
  return nullptr;
}

// The option, and the value that "--name=value" or "-n4" holds.
std::vector<std::string> split_option(const std::string& word) {
  if (const size_t equals = word.find('='); equals != std::string::npos) {
    return {word.substr(0, equals), word.substr(equals + 1)};
  }
  const size_t digit = word.find_first_of("0123456789");
  if (digit != std::string::npos && is_digits(word.substr(digit)) &&
      find_option(word.substr(0, digit)) != nullptr) {
    return {word.substr(0, digit), word.substr(digit)};
  }
  return {word};
}

// Takes one option and its values from the front of `arguments`.
std::pair<const Option*, std::vector<std::string>> take_option(std::span<char*>& arguments) {
  char* last = nullptr;
  const auto take = [&] {
    last = arguments[0];
    arguments = arguments.subspan(1);
    return last;
  };
  std::vector<std::string> words = split_option(take());
  const Option* option = find_option(words[0]);
  if (option == nullptr) refuse("there is no option {}; see --help", words[0]);
  if (option->apply == nullptr) refuse("{} is not supported: {}", words[0], option->meaning);

  const size_t values = split(option->values, ' ').size();
  const bool is_variable = option->apply == assign_variable || option == find_option("-x");
  const auto has_assignment = [&] {
    return is_variable && words.size() == 2 && words[1].find('=') != std::string::npos;
  };
  if (words.size() > values + 1) refuse("{} takes no value", words[0]);
  while (words.size() <= values && !has_assignment()) {
    // A first value that begins with a dash is the next option, after a value that was left out.
    if (arguments.empty() || (words.size() == 1 && arguments[0][0] == '-')) {
      refuse("{} needs {}", words[0], option->values);
    }
    words.emplace_back(take());
  }
  if (has_assignment() || (is_variable && words.size() == 3)) {
    const size_t length = words.back().size() - (has_assignment() ? words[1].find('=') + 1 : 0);
    std::memset(last + std::strlen(last) - length, '*', length);
  }
  return {option, words};
}

// mpirun would start a second program for "first : -n 2 second".
void refuse_second_program(const std::vector<std::string>& command) {
  for (auto word = std::ranges::find(command, ":"); command.end() - word > 2; ++word) {
    if (word->starts_with('-') && find_option(*word) == find_option("-n") && is_digits(word[1])) {
      refuse(
          "all ranks run one program; if \": {} {}\" is for that program, put -- before its name",
          word[0], word[1]);
    }
  }
}

}  // namespace

Options read_options(std::span<char*> arguments) {
  Options options;
  std::map<const Option*, std::string> given;
  const auto next_is = [&](std::string_view start) {
    return !arguments.empty() && std::string_view(arguments[0]).starts_with(start);
  };
  const auto at_separator = [&] { return next_is("--") && std::strlen(arguments[0]) == 2; };
  while (next_is("-") && !at_separator()) {
    const auto taken = take_option(arguments);
    const Option* option = taken.first;
    Words words = taken.second;
    if (words.size() > 1 && !option->repeats &&
        given.try_emplace(option, words[1]).first->second != words[1]) {
      refuse("{} is given twice, as {:?} and {:?}", words[0], given[option], words[1]);
    }
    at(words[0], [&] { option->apply(options, words); });
  }
  const bool is_separated = at_separator();
  options.job.command.assign(arguments.begin() + (is_separated ? 1 : 0), arguments.end());
  if (!is_separated) refuse_second_program(options.job.command);

  if (options.job.command.empty() && options.answer.empty()) {
    refuse("name a program to run; see --help");
  }
  if (!options.job.command.empty() && !options.answer.empty()) {
    refuse("-h, --help and --version start no program; hosts follow -H");
  }
  return options;
}

}  // namespace tutti::run
