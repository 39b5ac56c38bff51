/* libnvidia-ml.so.1. Like the real one, it counts devices that CUDA cannot use. */
#include "device.h"

#include <stdio.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetCount_v2(int *count) {
  *count = installed_devices();
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) {
  *count = 0;
  return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = driver_version();
  return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "%s", driver_version() < 13000 ? "570.0" : "580.0");
  return SUCCESS;
}
