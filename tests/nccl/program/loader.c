/* Checks dlopen in a process that has tutti's libnccl preloaded, and does not link it.
 *
 * Usage: nccl_loader PATH_OF_NVIDIAS_LIBRARY
 *
 * Only this program's RUNPATH leads to plugins/libnccl-plugin.so. */
#include <dlfcn.h>

#include "check.h"

static void* load(const char* name, int flags) {
  void* library = dlopen(name, flags);
  CHECK(library != NULL, "%s", dlerror());
  return library;
}

static void check_plugin(const char* name) {
  void* plugin = load(name, RTLD_NOW);
  CHECK(dlsym(plugin, "nccl_plugin") != NULL, "%s gave another library", name);
  CHECK(dlclose(plugin) == 0, "%s", dlerror());
  CHECK(dlopen(name, RTLD_NOW | RTLD_NOLOAD) == NULL, "%s is still loaded", name);
}

int main(int argc, char** argv) {
  CHECK(argc == 2, "usage: %s LIBRARY", argv[0]);
  void* preloaded = dlsym(load(NULL, RTLD_NOW), "ncclGetVersion");
  CHECK(preloaded != NULL, "nothing is preloaded");
  const char* names[] = {argv[1], "libnccl.so", "libnccl.so.2", "/absent/libnccl.so.2.28.9"};
  const int flags[] = {RTLD_NOW | RTLD_GLOBAL, RTLD_LAZY, RTLD_NOW | RTLD_NOLOAD,
                       RTLD_NOW | RTLD_DEEPBIND};
  for (int index = 0; index < 16; ++index) {
    void* library = load(names[index / 4], flags[index % 4]);
    CHECK(dlsym(library, "ncclGetVersion") == preloaded, "%s is another library", names[index / 4]);
    check_which_library_is_mapped();
    CHECK(dlclose(library) == 0, "%s", dlerror());
  }

  check_plugin("libnccl-plugin.so");
  check_plugin("$ORIGIN/plugins/libnccl-plugin.so");
  CHECK(dlopen("/absent/libnccl.so.2/libother.so", RTLD_NOW) == NULL, "a folder's name counted");
  CHECK(strstr(dlerror(), "libother.so") != NULL, "dlerror does not name the file");
  return EXIT_SUCCESS;
}
