// The calls that need no communicator: errors, logs, configs and tickets.
#include <algorithm>
#include <cstring>

#include "lib/api/handles.hpp"
#include "lib/api/widen.hpp"
#include "lib/bootstrap/bootstrap.hpp"
#include "lib/bootstrap/contacts.hpp"

using namespace tutti;

namespace {

void check_room_for_ticket(char* ticket, size_t capacity) {
  tutti::required(ticket, "ticket");
  if (capacity < TUTTI_TICKET_SIZE) {
    tutti::refuse("capacity is {}, but a ticket needs TUTTI_TICKET_SIZE, which is {}", capacity,
                  TUTTI_TICKET_SIZE);
  }
}

const Failure out_of_memory(TUTTI_SYSTEM_ERROR, "out of memory");

// `kept` is a plain pointer, since a static destructor may make a call that fails after this
// thread's thread_local objects have been destroyed.
void keep_as_last_error(const Failure& failure) {
  thread_local Failure* kept = nullptr;
  struct AtThreadExit {
    ~AtThreadExit() {
      last_error = nullptr;
      delete std::exchange(kept, nullptr);
    }
  };
  thread_local const AtThreadExit at_thread_exit;
  if (kept == nullptr) kept = new Failure(failure);
  last_error = &(*kept = failure);
}

}  // namespace

tutti_status tutti::remember_failure() noexcept {
  try {
    keep_as_last_error(current_failure());
  } catch (const std::bad_alloc&) {
    last_error = &out_of_memory;
  }
  return last_error->status();
}

const char* tutti_version() { return TUTTI_VERSION; }

const char* tutti_last_error() { return last_error != nullptr ? last_error->what() : ""; }
int tutti_last_error_rank() { return last_error != nullptr ? last_error->rank() : -1; }
int tutti_last_error_is_earlier() { return last_error != nullptr && last_error->is_earlier(); }

tutti_status tutti_set_last_failure(const char* text, int rank, int is_earlier) {
  return guarded([&] {
    keep_as_last_error({TUTTI_OK, &required(text, "text"), rank, is_earlier != 0});
  });
}

tutti_status tutti_set_last_error(const char* text) { return tutti_set_last_failure(text, -1, 0); }

tutti_status tutti_set_log_callback(tutti_log_callback callback, void* context) {
  return guarded([&] { set_log_callback(callback, context); });
}

tutti_status tutti_partition(size_t count, int parts, int index, size_t* begin, size_t* end) {
  return guarded([&] {
    if (parts < 1) refuse("parts is {}, but must be at least 1", parts);
    if (index < 0 || index >= parts) refuse("index is {}, but there are {} parts", index, parts);
    const auto edge = [&](size_t part) {
      return count / parts * part + std::min(part, count % parts);
    };
    required(end, "end");
    required(begin, "begin") = edge(index);
    *end = edge(index + 1);
  });
}

tutti_status tutti_config_create(tutti_config** config) {
  return guarded([&] {
    tutti_config*& result = required(config, "config");
    result = new tutti_config;
  });
}

tutti_status tutti_config_set(tutti_config* config, const char* key, const char* value) {
  return guarded(
      [&] { required(config, "config").set(&required(key, "key"), &required(value, "value")); });
}

tutti_status tutti_config_setting(const tutti_config* config, const char* key, char* value,
                                  size_t capacity) {
  return guarded([&] {
    write_value(Settings::resolve(config).text_of(&required(key, "key")), value, capacity);
  });
}

tutti_status tutti_config_set_store(tutti_config* config, const tutti_store* store) {
  return guarded([&] {
    const tutti_store whole = widen(required(store, "store"), "store");
    if (whole.set == nullptr || whole.get == nullptr) refuse("store needs both set and get");
    required(config, "config").store = whole;
  });
}

tutti_status tutti_config_set_interrupt(tutti_config* config, tutti_interrupt_callback callback,
                                        void* context) {
  return guarded([&] { required(config, "config").interrupt = {callback, context}; });
}

tutti_status tutti_config_destroy(tutti_config* config) {
  delete config;
  return TUTTI_OK;
}

tutti_status tutti_ticket_create(const tutti_config* config, char* ticket, size_t capacity) {
  return guarded([&] {
    check_room_for_ticket(ticket, capacity);
    ticket[create_ticket(Settings::resolve(config)).copy(ticket, capacity - 1)] = '\0';
  });
}

tutti_status tutti_unique_id_create(const tutti_config* config, char* id, size_t capacity) {
  return guarded([&] {
    required(id, "id");
    if (capacity < TUTTI_UNIQUE_ID_SIZE) {
      refuse("capacity is {}, but a unique id needs TUTTI_UNIQUE_ID_SIZE, which is {}", capacity,
             TUTTI_UNIQUE_ID_SIZE);
    }
    write_value(create_unique_id(Settings::resolve(config)), id, capacity);
  });
}

tutti_status tutti_comm_ticket(tutti_comm* comm, char* ticket, size_t capacity) {
  return guarded([&] {
    check_room_for_ticket(ticket, capacity);
    const Roster& roster = communicator_of(comm).control().roster();
    ticket[contact_of(roster, roster.rank).copy(ticket, capacity - 1)] = '\0';
  });
}
