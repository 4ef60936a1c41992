#include "host.h"

#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <time.h>

// The release whose VM programs and calling convention this runtime knows.
static const char TVM_VERSION[] = "0.27.0.post1";

#ifdef __aarch64__
static const char TRIPLE[] = "aarch64-linux-gnu";

// The bits of the kernel's two words, those of the second from 64 on.
static const char* const FEATURES[128] = {
    [0] = "fp",       [1] = "asimd",     [7] = "crc32",  [8] = "atomics",  [9] = "fphp",
    [10] = "asimdhp", [12] = "asimdrdm", [15] = "lrcpc", [20] = "asimddp", [64 + 13] = "i8mm",
};

// With a space on both sides of each.
static const char* cpu_flags(Loader* loader) {
  const unsigned long words[] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2)};
  const char* flags = " ";
  for (int bit = 0; bit < 128; bit++) {
    if (FEATURES[bit] && words[bit / 64] >> bit % 64 & 1) {
      flags = formatted(loader, "%s%s ", flags, FEATURES[bit]);
    }
  }
  return flags;
}
#else
static const char TRIPLE[] = "x86_64-linux-gnu";

static const char* cpu_flags(Loader* loader) {
  enum { LONGEST = 16384 };
  char* line = SCRATCH(loader, char, LONGEST);
  FILE* info = fopen("/proc/cpuinfo", "re");
  if (!info) incompatible(loader, "cannot be checked, since /proc/cpuinfo cannot be read");
  while (fgets(line, LONGEST, info) && strncmp(line, "flags", strlen("flags"))) {
  }
  fclose(info);
  *strchrnul(line, '\n') = ' ';
  return line;
}
#endif

static void check_features(Loader* loader, const Json* target) {
  const char *flags = cpu_flags(loader), *missing = "";
  EACH (feature, json_field(target, "features")) {
    const char* name = json_text(loader, feature);
    if (!strstr(flags, formatted(loader, " %s ", name))) {
      missing = formatted(loader, "%s%s%s", missing, *missing ? ", " : "", name);
    }
  }
  if (*missing) incompatible(loader, "needs CPU features that this machine lacks: %s", missing);
}

void check_host(Loader* loader, const Json* manifest) {
  const Json* target = json_field(manifest, "target");
  const char* tvm = json_text(loader, json_field(json_field(manifest, "versions"), "tvm"));
  const char* triple = json_text(loader, json_field(target, "triple"));
  if (strcmp(tvm, TVM_VERSION)) {
    incompatible(loader, "was built with TVM %s, but this runtime is for %s", tvm, TVM_VERSION);
  }
  if (strcmp(triple, TRIPLE)) {
    incompatible(loader, "was built for %s, but this machine is %s", triple, TRIPLE);
  }
  check_features(loader, target);
}

// Up to two numbers from a group's file. It returns how many it has read.
static int scan(const char* group, const char* name, long* first, long* second) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", group, name);
  FILE* file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return count;
}

static int limit_of(const char* group) {
  long quota, period, unused;
  bool is_read = scan(group, "cpu.max", &quota, &period) == 2 ||
                 (scan(group, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                  scan(group, "cpu.cfs_period_us", &period, &unused) == 1);
  return is_read && quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

// A line of /proc/self/cgroup is a number, the controllers and a path. Version 2 names none.
static int limit_along(const char* root, char* line) {
  strsep(&line, ":");
  const char *controllers = strsep(&line, ":"), *path = strsep(&line, "\n");
  if (!path || (*controllers && !strstr(controllers, "cpu"))) return INT_MAX;
  char group[PATH_MAX];
  size_t top = snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, controllers);
  if (top >= sizeof group) return INT_MAX;
  snprintf(group + top, sizeof group - top, "%s", path);
  // A parent's limit holds too. In a container, the top may be the only one that is mounted.
  int limit = INT_MAX;
  for (char* end = group + strlen(group); end; end = strrchr(group + top, '/')) {
    *end = 0;
    int own = limit_of(group);
    if (own < limit) limit = own;
  }
  return limit;
}

int tunery_cpu_limit(const char* root) {
  char line[PATH_MAX];
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE* groups = fopen(line, "re");
  int limit = INT_MAX;
  while (groups && fgets(line, sizeof line, groups)) {
    int own = limit_along(root, line);
    if (own < limit) limit = own;
  }
  if (groups) fclose(groups);
  return limit;
}

int tunery_allowed_cores(void) {
  cpu_set_t sets[8];  // One holds 1024 cores.
  int cores = sched_getaffinity(0, sizeof sets, sets) ? 1 : CPU_COUNT_S(sizeof sets, sets);
  int limit = tunery_cpu_limit("");
  return cores < limit ? cores : limit;
}

int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}
