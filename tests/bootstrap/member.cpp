// A rank for launchers to start: it has no settings. Each argument is one thing to do, in order.
//
//   sum            init, add up the ranks, print "RANK/SIZE=SUM", and destroy
//   inside=COMMAND the same, and run a shell command before the destroy
//   time-out       init with a timeout of one second, which must fail
//   late=VAR=N     if the variable has that value, sleep for three seconds
//   absent=VAR=N   if the variable has that value, only sleep for four seconds
//   run=COMMAND    run a shell command as a child
//   mpi=LIBRARY    MPI_Init of that library, and MPI_Finalize at exit
#include <dlfcn.h>
#include <tutti/tutti.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

void* mpi = nullptr;

void require(bool succeeded, const char* (*why)()) {
  if (succeeded) return;
  std::printf("failed: %s\n", why());
  std::exit(EXIT_FAILURE);
}

void run(const std::string& command) {
  require(std::system(command.c_str()) == 0, [] { return "the command"; });
}

void sum(const std::string& command = "") {
  tutti_comm* comm = nullptr;
  require(tutti_comm_init(nullptr, &comm) == TUTTI_OK, tutti_last_error);
  const int rank = tutti_comm_rank(comm);
  int total = 0;
  require(
      tutti_allreduce(comm, &rank, &total, 1, TUTTI_INT32, TUTTI_SUM, nullptr, nullptr) == TUTTI_OK,
      tutti_last_error);
  std::printf("%d/%d=%d\n", rank, tutti_comm_size(comm), total);
  if (!command.empty()) run(command);
  require(tutti_comm_destroy(comm) == TUTTI_OK, tutti_last_error);
}

void time_out() {
  tutti_config* config = nullptr;
  tutti_comm* comm = nullptr;
  require(tutti_config_create(&config) == TUTTI_OK &&
              tutti_config_set(config, "timeout", "1") == TUTTI_OK,
          tutti_last_error);
  require(tutti_comm_init(config, &comm) == TUTTI_TIMEOUT, [] { return "init did not time out"; });
  tutti_config_destroy(config);
}

void start_mpi(const std::string& library) {
  mpi = dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL);
  require(mpi != nullptr, []() -> const char* { return dlerror(); });
  const auto init = reinterpret_cast<int (*)(int*, char***)>(dlsym(mpi, "MPI_Init"));
  require(init(nullptr, nullptr) == 0, [] { return "MPI_Init"; });
  std::atexit([] { reinterpret_cast<int (*)()>(dlsym(mpi, "MPI_Finalize"))(); });
}

bool holds(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  const char* value = std::getenv(assignment.substr(0, equals).c_str());
  return value != nullptr && value == assignment.substr(equals + 1);
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (int index = 1; index < argc; ++index) {
    const std::string word = argv[index];
    if (word == "sum") sum();
    if (word == "time-out") time_out();
    if (word.starts_with("late=") && holds(word.substr(5))) sleep(3);
    if (word.starts_with("inside=")) sum(word.substr(7));
    if (word.starts_with("run=")) run(word.substr(4));
    if (word.starts_with("mpi=")) start_mpi(word.substr(4));
    if (word.starts_with("absent=") && holds(word.substr(7))) return sleep(4);
  }
}
