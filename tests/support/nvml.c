/* A stand-in for libnvidia-ml.so.1, so that tests go through the real Python binding.
 *
 * It has an H200 ("GPU-aaaa"), a MIG slice ("MIG-bbbb") that answers almost nothing, and the CUDA simulator's first
 * H100. While the file $FAKE_NVML_STATE holds "lost", "hot" or "stuck", the GPUs have fallen off the bus, are
 * throttled, or block every caller. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, LOST = 15 };
typedef struct { const char *uuid, *name; } Device;
static Device devices[] = {
    {"GPU-aaaa", "NVIDIA H200"},
    {"MIG-bbbb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb"},
    {"GPU-c0c0c0c0-c0c0-c0c0-c0c0-c0c0c0c0c0c0", "NVIDIA H100 80GB HBM3"},
};
static Device *const slice = devices + 1;

static int state_is(const char *wanted) {
  char state[16] = "";
  const char *path = getenv("FAKE_NVML_STATE");
  FILE *file = path ? fopen(path, "r") : NULL;
  if (!file) return 0;
  int found = fscanf(file, "%15s", state) == 1 && !strcmp(state, wanted);
  fclose(file);
  return found;
}

#define ANSWER(statement) { \
  if (state_is("lost")) return LOST; \
  if (device == slice) return NOT_SUPPORTED; \
  statement; return OK; }

int nvmlInitWithFlags(unsigned flags) {
  while (state_is("stuck")) usleep(10000);
  return OK;
}
/* Torch's allocator needs these to say that it is out of memory. As in a container, it finds no process. */
int nvmlInit_v2(void) { return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device **device) { *device = devices + 2; return OK; }
int nvmlDeviceGetComputeRunningProcesses(Device *device, unsigned *count, void *found) { *count = 0; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 13000; return OK; }

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.00"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { *device = devices + index; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
  for (*device = devices; *device < devices + 3; ++*device)
    if (!strcmp((*device)->uuid, uuid)) return OK;
  return NOT_FOUND;
}
int nvmlDeviceGetName(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", device->name); return OK; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", device->uuid); return OK; }

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) ANSWER(*milliwatts = 650500)
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) ANSWER(*milliwatts = 700000)
int nvmlDeviceGetTotalEnergyConsumption(Device *device, unsigned long long *millijoules) ANSWER(*millijoules = 9000000)
int nvmlDeviceGetClockInfo(Device *device, int kind, unsigned *mhz) ANSWER(*mhz = state_is("hot") ? 900 : 1980)
int nvmlDeviceGetMaxClockInfo(Device *device, int kind, unsigned *mhz) ANSWER(*mhz = 1980)
int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *celsius) ANSWER(*celsius = state_is("hot") ? 91 : 60)
int nvmlDeviceGetCurrentClocksEventReasons(Device *device, unsigned long long *bits)
    ANSWER(*bits = state_is("hot") ? 0x20 : 0x1)
int nvmlDeviceGetMemoryInfo(Device *device, unsigned long long *bytes) {
  if (device == slice) return NO_PERMISSION;
  ANSWER(bytes[0] = 4000; bytes[1] = 500; bytes[2] = 3500)
}
int nvmlDeviceGetMemoryInfo_v2(Device *device, unsigned long long *bytes) {
  if (device == slice) return NO_PERMISSION;
  ANSWER(bytes[1] = 4000; bytes[2] = 500; bytes[3] = 500; bytes[4] = 3000)
}

typedef struct { unsigned id, status; double value; const char *names[3]; } GpmMetric;
typedef struct { unsigned version, count; void *first, *second; GpmMetric metrics[1]; } GpmQuery;
int nvmlGpmQueryDeviceSupport(Device *device, unsigned *support) ANSWER(support[1] = 1)
int nvmlGpmSampleAlloc(int **sample) { *sample = calloc(1, sizeof(int)); return OK; }
int nvmlGpmSampleGet(Device *device, int *sample) { static int taken; ANSWER(*sample = ++taken) }
int nvmlGpmMetricsGet(GpmQuery *query) {
  int in_order = *(int *)query->first < *(int *)query->second;
  query->metrics[0].status = in_order && query->metrics[0].id == 5 ? OK : NOT_SUPPORTED;
  query->metrics[0].value = 42.0;
  return OK;
}
