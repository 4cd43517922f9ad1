// The settings of tutti that NCCL's variables and a program's ncclConfig_t stand for.
#pragma once

#include <tutti/tutti.h>

#include <memory>
#include <optional>
#include <string>

#include "compat/nccl/nccl.hpp"

namespace tutti::nccl {

// The fields of an ncclConfig_t that have a meaning here, with the variables that override them.
struct Options {
  explicit Options(const ncclConfig_t* config);

  std::optional<bool> blocks;
  std::string network;
  std::string name;
};

class Config {
 public:
  // For a part, which has its parent's settings.
  static Config for_part(const Options& options);
  static Config for_init(const Options& options);

  void set(const char* key, const std::string& value) const;
  [[nodiscard]] tutti_config* get() const { return config_.get(); }

 private:
  Config();
  // Does nothing if the setting's own variable is set.
  void set_from(const char* variable, const char* key, const std::string& value) const;
  void choose_transports(const Options& options) const;
  void choose_algorithm() const;
  void set_up_verbs() const;

  std::shared_ptr<tutti_config> config_;
};

}  // namespace tutti::nccl
