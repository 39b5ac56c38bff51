/* Simulated GPUs. Their memory is host memory, counted against a limit for each process. */
#define _GNU_SOURCE
#include "device.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define LARGE_BYTES (30 << 20) /* an allocation above this is logged */

struct device {
  int number; /* on the machine, whatever CUDA_VISIBLE_DEVICES hides */
  bool has_context;
  cudaError_t pending; /* of a failed kernel that nobody has waited for yet */
  char *printed;       /* what that kernel will print */
  cudaError_t sticky;
  size_t used;
};

struct block {
  void *address;
  size_t size;
  struct device *device;
  struct block *next;
};

static struct device devices[MAX_DEVICES];
static int visible;
static pid_t started_by;
static bool blocking;
static struct block *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

int installed_devices(void) { return setting("CUDA_FAKE_GPUS", 1); }
int visible_devices(void) { return visible; }
int driver_version(void) { return setting("CUDA_FAKE_OLD_DRIVER", 0) ? 12080 : 13000; }
size_t total_memory(void) { return (size_t)setting("CUDA_FAKE_MB", 4096) << 20; }
size_t used_memory(int ordinal) { return devices[ordinal].used; }
bool has_context(int ordinal) { return devices[ordinal].has_context; }
bool launches_block(void) { return blocking; }
bool is_dead(int ordinal) { return devices[ordinal].sticky; }

/* Appends "PID EVENT AMOUNT" to the file that CUDA_FAKE_LOG names. */
static void log_event(const char *event, long amount) {
  const char *path = getenv("CUDA_FAKE_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) {
    fprintf(log, "%d %s %ld\n", getpid(), event, amount);
    fclose(log);
  }
}

/* As in CUDA, the list ends at the first entry that names no device. */
static void read_visible_devices(void) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  for (visible = 0; visible < installed_devices() && visible < MAX_DEVICES; visible++) {
    long number = visible;
    if (list) {
      char *end;
      number = strtol(list, &end, 10);
      if (end == list || number < 0 || number >= installed_devices())
        return;
      list = end + (*end == ',');
    }
    devices[visible].number = number;
  }
}

static bool may_name_threads(void) {
  char path[64];
  snprintf(path, sizeof path, "/proc/self/task/%d/comm", gettid());
  int file = open(path, O_WRONLY | O_TRUNC);
  return file >= 0 && close(file) == 0;
}

/* The driver calls /tmp/nvidia-mps/control, and goes on if it is not there. Nothing can listen at
 * the path here, so a host's real daemon is left alone. */
static bool finds_no_mps_daemon(void) {
  struct sockaddr_un control = {AF_UNIX, "/proc/self/nvidia-mps/control"};
  int client = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), on = 1;
  if (client < 0)
    return false;
  bool is_absent = setsockopt(client, SOL_SOCKET, SO_PASSCRED, &on, sizeof on) == 0 &&
                   connect(client, (struct sockaddr *)&control, sizeof control) && errno == ENOENT;
  close(client);
  return is_absent;
}

cudaError_t start_driver(void) {
  if (started_by)
    return started_by == getpid() ? cudaSuccess : cudaErrorInitializationError;
  if (driver_version() < 13000)
    return cudaErrorInsufficientDriver;
  read_visible_devices();
  if (!visible)
    return cudaErrorNoDevice;
  if (!may_name_threads() || !finds_no_mps_daemon())
    return cudaErrorOperatingSystem;
  blocking = setting("CUDA_LAUNCH_BLOCKING", 0);
  started_by = getpid();
  return cudaSuccess;
}

cudaError_t use_device(int ordinal) {
  cudaError_t error = start_driver();
  if (error)
    return error;
  struct device *device = &devices[ordinal];
  if (!device->has_context)
    log_event("context", device->number);
  device->has_context = true;
  return device->sticky;
}

void fail_kernel(int ordinal, cudaError_t error, const char *printed) {
  struct device *device = &devices[ordinal];
  if (!device->pending) {
    device->pending = error;
    device->printed = strdup(printed);
  }
  if (blocking)
    wait_for_device(ordinal);
}

static _Atomic long wait_count;

long waits(void) { return wait_count; }
bool has_failed(int ordinal) { return devices[ordinal].pending; }

cudaError_t wait_for_device(int ordinal) {
  struct device *device = &devices[ordinal];
  wait_count++;
  if (device->pending && !device->sticky) {
    dprintf(STDERR_FILENO, "%s", device->printed);
    device->sticky = device->pending;
  }
  return use_device(ordinal);
}

cudaError_t allocate(int ordinal, size_t size, void **address) {
  struct device *device = &devices[ordinal];
  if (device->used + size > total_memory()) {
    log_event("refused_MB", (device->used + size) >> 20);
    return cudaErrorMemoryAllocation;
  }
  /* Pages that are never written cost nothing, so a test can ask for more than the host has. */
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*address == MAP_FAILED)
    return cudaErrorMemoryAllocation;
  struct block *block = malloc(sizeof *block);
  pthread_mutex_lock(&blocks_lock);
  *block = (struct block){*address, size, device, blocks};
  blocks = block;
  device->used += size;
  pthread_mutex_unlock(&blocks_lock);
  if (size > LARGE_BYTES)
    log_event("held_MB", device->used >> 20);
  return cudaSuccess;
}

void release(void *address) {
  pthread_mutex_lock(&blocks_lock);
  struct block **link = &blocks;
  while (*link && (*link)->address != address)
    link = &(*link)->next;
  struct block *block = *link;
  if (block) {
    munmap(address, block->size);
    block->device->used -= block->size;
    *link = block->next;
    free(block);
  }
  pthread_mutex_unlock(&blocks_lock);
}
