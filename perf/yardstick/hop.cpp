// Prints the hop between two cores, in nanoseconds, for many placements of them.
#include "placement.hpp"

int main() {
  for (int sample = 0; sample < 500; ++sample)
    std::printf("%.0f\n", yardstick::hop_nanoseconds(20));
}
