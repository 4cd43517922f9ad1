// This rank's settings and versions, and the settings with which it takes part in the check.
#pragma once

#include "lib/settings/settings.hpp"
#include "tools/info/cluster/survey.hpp"

namespace tutti::info::cluster {

class OwnSettings {
 public:
  // A variable with a bad value becomes an error in the profile, and counts as not set.
  OwnSettings();

  // It has no confidential setting.
  [[nodiscard]] const Profile& profile() const { return profile_; }
  // The defaults, but for what the ranks need in order to meet. So no difference is refused.
  [[nodiscard]] Config for_meeting() const;
  // The user's settings, but with the defaults for the keys in `differing`.
  [[nodiscard]] Config for_links(std::span<const std::string> differing) const;

 private:
  void add_settings();

  Config valid_;  // Hides the bad variables.
  Profile profile_;
};

}  // namespace tutti::info::cluster
