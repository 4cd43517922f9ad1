/* The inputs of the calls, and a reference for NCCL's reductions. An element is its bits. */
#pragma once

#include <nccl.h>
#include <stdint.h>

#define RANKS 3

size_t size_of(ncclDataType_t type);
/* An element that follows from the seed. Floats are small whole numbers, so that the order of a
 * reduction does not matter. Integers use all their bits, but in a mean, whose sum must fit. */
uint64_t seeded_element(ncclDataType_t type, ncclRedOp_t op, uint64_t seed);
/* With `scalars`, each rank's input is first multiplied by its scalar. */
uint64_t reduce_elements(ncclDataType_t type, ncclRedOp_t op, const uint64_t inputs[RANKS],
                         const uint64_t* scalars);
