#include "lib/bootstrap/contacts.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "lib/bootstrap/ticket.hpp"
#include "lib/os/file_lock.hpp"

namespace tutti {
namespace {

// The file is {"version": 1, "communicators": {NAME: [CONTACT, ...]}}.
constexpr int contacts_version = 1;
constexpr size_t max_contacts_bytes = 1 << 20;

std::string contact_key(const Settings& settings, int rank) {
  return fmt::format("tutti/contact/{}/{}", settings.name, rank);
}

class ContactsFile {
 public:
  explicit ContactsFile(const Settings& settings)
      : path_(printable(settings.contacts)),
        name_(printable(settings.name)),
        file_([&] { return open(settings.contacts.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600); }) {
    if (!file_) throw cannot("open");
    // A rank that is stopped while it holds the lock is the very one to replace, so this goes on
    // without the lock if it must.
    lock_file(file_);
    std::string text(max_contacts_bytes, '\0');
    const ssize_t size = pread(file_.get(), text.data(), text.size(), 0);
    if (size < 0) throw cannot("read");
    size_ = size;
    text.resize(size_);
    if (text.find_first_not_of(" \t\r\n") == std::string::npos) return;
    try {
      // A rank that resumes may write a shorter text over a longer one, so the rest is ignored.
      nlohmann::json json;
      std::istringstream(text) >> json;
      if (json.at("version") != contacts_version) {
        refuse("the contacts file {} has version {}, but this tutti reads version {}", path_,
               json.at("version").dump(), contacts_version);
      }
      json.at("communicators").get_to(communicators_);
    } catch (const nlohmann::json::exception& error) {
      refuse("{} is not a contacts file: {}", path_, error.what());
    }
  }

  std::vector<std::string>& contacts() { return communicators_[name_]; }

  // In one write, over all that was there, so that a kill leaves the old text or the new.
  void save() const {
    const nlohmann::json json{{"version", contacts_version}, {"communicators", communicators_}};
    const std::string text = fmt::format(
        "{:{}}", json.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) + "\n",
        std::max<size_t>(size_, 1));
    if (pwrite(file_.get(), text.data(), text.size(), 0) != std::ssize(text)) {
      throw cannot("write");
    }
  }

 private:
  [[nodiscard]] Failure cannot(std::string_view verb) const {
    return system_failure(fmt::format("{} the contacts file {}", verb, path_));
  }

  std::string path_;
  std::string name_;
  Descriptor file_;
  size_t size_ = 0;
  std::map<std::string, std::vector<std::string>> communicators_;
};

}  // namespace

std::string contact_of(const Roster& roster, int rank) {
  if (roster.join_key.key.empty()) {
    refuse("only a communicator from tutti_comm_init with survive=1 takes replacements");
  }
  return write_ticket(roster.join_key.secret, roster.card(rank).host, roster.card(rank).addresses);
}

// The rank is a member by now, and must not fail because it was admitted late in its timeout.
void publish_contact(const Settings& settings, const Roster& roster) {
  InitDeadline deadline(settings);
  open_user_store(*settings.store, deadline)
      ->publish(contact_key(settings, roster.rank), contact_of(roster, roster.rank));
}

// The rank's own contact is there too, for a file that several ranks share.
void save_contacts(const ControlPlane& control) {
  const Roster& roster = control.roster();
  if (control.settings.contacts.empty() || roster.join_key.key.empty()) return;
  ContactsFile file(control.settings);
  file.contacts() = {contact_of(roster, roster.rank)};
  for (const int peer : control.membership->neighbours()) {
    file.contacts().push_back(contact_of(roster, peer));
  }
  file.save();
}

std::vector<RootAddress> find_contacts(Init& init) {
  const Settings& settings = init.settings;
  const Launch& launch = init.launch;
  InitDeadline& deadline = init.deadline;
  std::vector<std::string> tickets;
  if (!settings.contacts.empty()) tickets = ContactsFile(settings).contacts();
  std::istringstream given(settings.ticket);
  for (std::string ticket; given >> ticket;) tickets.push_back(ticket);
  // A second try must see the generations that the first has read, so each opens the store anew.
  const auto store = settings.store ? open_user_store(*settings.store, deadline) : nullptr;
  for (int rank = 0; store && rank < launch.size; ++rank) {
    if (rank == launch.rank) continue;
    if (auto ticket = store->latest(contact_key(settings, rank))) tickets.push_back(*ticket);
    deadline.wait({}, 0);
    // Each rank costs one key that is not there, for which the store may wait.
    if (!tickets.empty() && deadline.waited() >= settings.timeout / 2) break;
    if (deadline.expired()) throw deadline.timeout("the store to give a running rank's contact");
  }
  std::vector<RootAddress> contacts;
  for (const std::string& ticket : tickets) contacts.push_back(read_ticket(ticket, init.host));
  if (contacts.empty() && launch.address) {
    contacts.push_back({.secret = digest_of(launch.job_name),
                        .route = {resolve(*launch.address, init.host, deadline)}});
  }
  return contacts;
}

}  // namespace tutti
