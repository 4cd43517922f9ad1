#include "numbers.h"

#include <math.h>

typedef struct {
  int bits;
  int is_signed;
  int mantissa; /* its stored bits; 0 in an integer type */
} Format;

static const Format formats[ncclNumTypes] = {
    [ncclInt8] = {8, 1},         [ncclUint8] = {8, 0},         [ncclInt32] = {32, 1},
    [ncclUint32] = {32, 0},      [ncclInt64] = {64, 1},        [ncclUint64] = {64, 0},
    [ncclFloat16] = {16, 1, 10}, [ncclFloat32] = {32, 1, 23},  [ncclFloat64] = {64, 1, 52},
    [ncclBfloat16] = {16, 1, 7}, [ncclFloat8e4m3] = {8, 1, 3}, [ncclFloat8e5m2] = {8, 1, 2}};

size_t size_of(ncclDataType_t type) { return formats[type].bits / 8; }

static int bias_of(Format format) { return (1 << (format.bits - format.mantissa - 2)) - 1; }

/* Rounds to nearest even. The value is +0 or normal in the format. */
static uint64_t encode(Format format, double value) {
  if (value == 0) return 0;
  int exponent = 0;
  const double fraction = frexp(fabs(value), &exponent);
  /* The leading bit adds 1 to the exponent, or 2 if rounding has carried. */
  const uint64_t significand = (uint64_t)nearbyint(ldexp(fraction, format.mantissa + 1));
  return ((uint64_t)(value < 0) << (format.bits - 1)) +
         ((uint64_t)(exponent - 2 + bias_of(format)) << format.mantissa) + significand;
}

/* The element is normal. */
static double decode(Format format, uint64_t element) {
  const uint64_t sign = 1ULL << (format.bits - 1), one = 1ULL << format.mantissa;
  const int exponent = (int)(element % sign / one) - bias_of(format);
  return (element & sign ? -1 : 1) *
         ldexp((double)(one + element % one), exponent - format.mantissa);
}

/* Drops the bits that the format lacks, and extends the sign. */
static uint64_t wrap(Format format, uint64_t value) {
  const int spare = 64 - format.bits;
  value <<= spare;
  return format.is_signed ? (uint64_t)((int64_t)value >> spare) : value >> spare;
}

uint64_t seeded_element(ncclDataType_t type, ncclRedOp_t op, uint64_t seed) {
  const Format format = formats[type];
  for (int round = 0; round < 2; ++round) seed = (seed ^ seed >> 29) * 0x9e3779b97f4a7c15ULL + 1;
  const int small = (int)(seed >> 40);
  if (format.mantissa) return encode(format, (small % 3 + 1) * (seed >> 63 ? -1 : 1));
  return wrap(format, op == ncclAvg ? (uint64_t)(small % 81 - 40 * format.is_signed) : seed);
}

static uint64_t reduce_floats(Format format, ncclRedOp_t op, const uint64_t* inputs,
                              const uint64_t* scalars) {
  double total = 0;
  for (int rank = 0; rank < RANKS; ++rank) {
    double term = decode(format, inputs[rank]);
    if (scalars) term = decode(format, encode(format, term * decode(format, scalars[rank])));
    total = rank == 0        ? term
            : op == ncclProd ? total * term
            : op == ncclMax  ? fmax(total, term)
            : op == ncclMin  ? fmin(total, term)
                             : total + term;
  }
  return encode(format, op == ncclAvg ? total / RANKS : total);
}

static uint64_t reduce_integers(Format format, ncclRedOp_t op, const uint64_t* inputs,
                                const uint64_t* scalars) {
  uint64_t total = 0;
  for (int rank = 0; rank < RANKS; ++rank) {
    const uint64_t term = inputs[rank] * (scalars ? scalars[rank] : 1);
    const int is_less = format.is_signed ? (int64_t)term < (int64_t)total : term < total;
    total = rank == 0        ? term
            : op == ncclProd ? total * term
            : op == ncclMax  ? (is_less ? total : term)
            : op == ncclMin  ? (is_less ? term : total)
                             : total + term;
  }
  return op == ncclAvg ? (uint64_t)((int64_t)total / RANKS) : total;
}

uint64_t reduce_elements(ncclDataType_t type, ncclRedOp_t op, const uint64_t inputs[RANKS],
                         const uint64_t* scalars) {
  const Format format = formats[type];
  return (format.mantissa ? reduce_floats : reduce_integers)(format, op, inputs, scalars);
}
