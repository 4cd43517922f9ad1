// Overlaps computation with communication, as a backward pass does: each layer's gradient is
// averaged over the ranks while the next one is computed.
//
//   c++ -std=c++20 overlap.cpp -ltutti -o overlap && tutti-run -n 2 ./overlap
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <tutti/tutti.hpp>
#include <vector>

int main() try {
  tutti::Comm comm;
  std::vector gradients(4, std::vector<float>(1 << 20));

  std::vector<tutti::Work> averages;
  for (int layer = 0; auto& gradient : gradients) {
    std::ranges::fill(gradient, ++layer * (comm.rank() + 1));  // stands for the real computation
    averages.push_back(comm.async().allreduce(gradient, gradient, TUTTI_AVG));
  }
  for (const tutti::Work& average : averages) average.wait();

  std::cout << "rank " << comm.rank() << ": the last mean is " << gradients.back().back() << '\n';
  comm.destroy();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
