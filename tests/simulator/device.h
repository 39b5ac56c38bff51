/* The state of the simulated GPUs, which the runtime, the driver and the Python kernels share.
 *
 * An *ordinal* counts the devices that CUDA_VISIBLE_DEVICES leaves, as every CUDA call does.
 */
#include <driver_types.h>
#include <stdbool.h>
#include <stddef.h>

#define MAX_DEVICES 16

long setting(const char *name, long otherwise);
int installed_devices(void);
int visible_devices(void);
int driver_version(void);

/* What cuInit does. It fails with an old driver, in a fork of a process that has called it, and
 * where the process may not name its threads under /proc, or look for the daemon of MPS. */
cudaError_t start_driver(void);

/* Makes the device's context if there is none, and returns the error that has killed it, if any. */
cudaError_t use_device(int ordinal);
bool has_context(int ordinal);

/* Records that a kernel has failed. Unless launches block, nothing shows until the next wait. */
void fail_kernel(int ordinal, cudaError_t error, const char *printed);
bool launches_block(void);
bool is_dead(int ordinal);

/* Waits for the device: a failed kernel now prints, and its error stays for good. */
cudaError_t wait_for_device(int ordinal);

/* How often the host has waited. No work counts as done before the next wait. */
long waits(void);
bool has_failed(int ordinal);

size_t total_memory(void);
size_t used_memory(int ordinal);
cudaError_t allocate(int ordinal, size_t size, void **address);
void release(void *address);
