// Threads as ranks: four threads each add up their share of the numbers to 1000, and combine the
// results. It needs no launcher.
//
//   c++ -std=c++20 threads.cpp -ltutti -o threads && ./threads
#include <array>
#include <cstdlib>
#include <future>
#include <iostream>
#include <tutti/tutti.hpp>
#include <vector>

static size_t add_up(tutti::Comm comm) {
  const auto [begin, end] = tutti::partition(1000, comm.size(), comm.rank());
  std::array<size_t, 1> sum{};
  for (size_t index = begin; index < end; ++index) sum[0] += index + 1;
  comm.allreduce(sum, sum);
  return sum[0];
}

int main() try {
  std::vector<std::future<size_t>> sums;
  for (tutti::Comm& comm : tutti::Comm::init_all(4)) {
    sums.push_back(std::async(std::launch::async, add_up, std::move(comm)));
  }
  for (auto& sum : sums) std::cout << "the sum is " << sum.get() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
