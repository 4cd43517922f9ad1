// What a rank's input is multiplied by before a sum: the factor or the scalar of tutti_options.
#pragma once

#include <cstdint>

namespace tutti {

struct Factor {
  enum class Form : uint8_t {
    real,     // For floats only.
    element,  // The first bytes of `bits` are an element of the call's type.
    address,  // Such an element lies at `bits` in CUDA memory, so only a kernel can read it.
  };

  Factor(double value) : real(value), form(Form::real) {}
  Factor(Form its_form, uint64_t its_bits) : bits(its_bits), form(its_form) {}

  union {
    double real;
    uint64_t bits;
  };
  Form form;
};

}  // namespace tutti
