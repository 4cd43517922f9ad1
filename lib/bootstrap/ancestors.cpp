#include "lib/bootstrap/ancestors.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace tutti {
namespace {

struct ProcessIds {
  std::string own, parent, group, session;
};

// The file starts with "PID (NAME) STATE PARENT GROUP SESSION", and NAME may hold any character.
ProcessIds ids_of(const std::string& process) {
  std::string text, state;
  std::getline(std::ifstream("/proc/" + process + "/stat"), text, '\0');
  ProcessIds ids{text.substr(0, text.find(' '))};
  std::istringstream(text.substr(text.rfind(')') + 1)) >> state >> ids.parent >> ids.group >>
      ids.session;
  return ids;
}

}  // namespace

std::vector<std::string> lineage() {
  std::vector<std::string> processes;
  for (ProcessIds ids = ids_of("self"); !ids.own.empty(); ids = ids_of(ids.parent)) {
    processes.push_back(ids.own);
  }
  return processes;
}

std::vector<std::string> group_leaders() {
  const ProcessIds ids = ids_of("self");
  return {ids.group, ids.session};
}

std::vector<std::string> strings_of(const std::string& process, const char* file) {
  std::vector<std::string> strings;
  std::ifstream stream("/proc/" + process + "/" + file);
  for (std::string text; std::getline(stream, text, '\0');) strings.push_back(text);
  return strings;
}

bool has_thread(const std::string& process, std::string_view name) {
  std::error_code error;
  for (std::filesystem::directory_iterator thread("/proc/" + process + "/task", error), end;
       thread != end; thread.increment(error)) {
    if (std::string its; std::getline(std::ifstream(thread->path() / "comm"), its) && its == name)
      return true;
  }
  return false;
}

std::string find_mapped_file(const std::string& process, const std::string& prefix) {
  const std::string maps = "/proc/" + process + "/maps";
  if (struct stat file{}; stat(maps.c_str(), &file) != 0 || file.st_uid != geteuid()) return "";
  std::ifstream stream(maps);
  for (std::string line; std::getline(stream, line);) {
    const size_t name = line.rfind('/') + 1;
    if (name > 0 && line.compare(name, prefix.size(), prefix) == 0) {
      return line.substr(line.find('/'));
    }
  }
  return "";
}

}  // namespace tutti
