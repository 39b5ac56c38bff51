/* libcuda.so.1: the few calls of the driver whose answers PyTorch reads. */
#include "device.h"

int cuInit(unsigned flags) { return start_driver(); }

int cuDriverGetVersion(int *version) {
  *version = driver_version();
  return 0;
}

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context(ordinal);
  return 0;
}

int cuCtxGetCurrent(void **context) {
  static char handle;
  *context = &handle;
  return 0;
}

int cuGetErrorString(int error, const char **text) {
  *text = "an error of the simulated driver";
  return 0;
}
