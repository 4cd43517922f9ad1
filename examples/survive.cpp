// Data-parallel training that loses a rank, goes on, takes it back, and converges:
//
//     tutti-run -n 4 --restart 1 survive
#include <tutti/tutti.hpp>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <random>
#include <thread>

namespace {

constexpr int steps = 400;
constexpr double learning_rate = 0.1;

// Fits y = slope * x to a batch of this rank's own points.
double gradient_at(double slope, std::mt19937& random) {
  constexpr int batch = 32;
  std::normal_distribution<double> normal;
  double gradient = 0;
  for (int point = 0; point < batch; ++point) {
    const double x = normal(random);
    const double y = 3 * x + 0.001 * normal(random);
    gradient += 2 * x * (slope * x - y) / batch;
  }
  return gradient;
}

int count(const std::vector<int32_t>& mask) {
  return static_cast<int>(std::ranges::count(mask, 1));
}

}  // namespace

int main() try {
  const tutti::Comm comm;  // In a replacement, this returns once the others have admitted it.
  std::mt19937 random(comm.rank());
  struct {
    double step = 0;
    double slope = 0;
  } state;

  // This example stays until its lost rank is back.
  while (state.step < steps || count(comm.active()) < comm.size()) {
    if (const std::vector<int32_t> admitted = comm.admit(); count(admitted) > 0) {
      // A newcomer gives zeros and the others agree, so no one rank has to survive this call.
      std::array<double, 3> sum{state.step, state.slope, admitted[comm.rank()] == 0 ? 1.0 : 0.0};
      comm.allreduce(sum, sum);
      state = {sum[0] / sum[2], sum[1] / sum[2]};
      if (admitted[comm.rank()] != 0) {
        std::printf("rank %d is back at step %.0f\n", comm.rank(), state.step);
        std::fflush(stdout);
      }
    }
    std::array gradient{gradient_at(state.slope, random)};
    comm.allreduce(gradient, gradient, TUTTI_AVG);  // the mean over those who are there
    state.slope -= learning_rate * gradient[0];
    if (++state.step == 5 && comm.rank() == 2) std::raise(SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // A real step takes longer.
  }
  if (comm.rank() == 0) {
    std::printf("with %d ranks, the slope is %.2f\n", count(comm.active()), state.slope);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
