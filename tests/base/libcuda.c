/* Stands in for NVIDIA's driver. It shows the GPUs in CUDA_VISIBLE_DEVICES, and a UUID ends in its GPU's digit. */
#include <stdlib.h>
#include <string.h>

static const char *visible;

int cuInit(unsigned flags) {
    visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible ? 0 : 100; /* CUDA_ERROR_NO_DEVICE */
}

int cuDeviceGetCount(int *count) {
    *count = (strlen(visible) + 1) / 2;
    return 0;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, 0, 16);
    uuid[15] = visible[2 * device] - '0';
    return 0;
}
