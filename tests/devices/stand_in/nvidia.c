/* Stands in for libnvidia-ml.so.1 and libcuda.so.1: two unlike cards, and a MIG slice of the second.
 * CUDA puts the faster card first, so its order is not NVML's. The environment sets what goes wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long big;
typedef struct { const char *name, *prefix; unsigned mark, megahertz, watts; big bytes; } Card;
static Card cards[] = {
    {"Stand-in Small", "GPU", 0x11, 1500, 70, 1ULL << 30},
    {"Stand-in Large", "GPU", 0x22, 1980, 700, 5ULL << 30},
    {"Stand-in Large MIG 1g", "MIG", 0x33, 0, 0, 1ULL << 28},
};
enum { SUCCESS = 0, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7 };

static int set(const char *name) { return getenv(name) && *getenv(name); }
static int fails(const char *call) { return set("FAILS") && strstr(call, getenv("FAILS")); }
static int is_slice(Card *card) { return card == cards + 2; }
static void uuid_of(Card *card, char *text) {
    unsigned m = card->mark * 0x01010101u, s = m & 0xffff;
    sprintf(text, "%s-%08x-%04x-%04x-%04x-%04x%08x", card->prefix, m, s, s, s, s, m);
}
#define CALL if (fails(__func__)) return NO_PERMISSION;
#define WHOLE CALL if (is_slice(card)) return UNSUPPORTED;

int nvmlInitWithFlags(unsigned flags) { CALL return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { CALL strcpy(text, "555.5"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { CALL *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) { CALL *card = cards + index; return SUCCESS; }
int nvmlDeviceGetHandleByUUID(const char *wanted, Card **card) {
    CALL
    char own[96];
    for (*card = cards; *card < cards + 3; ++*card)
        if (uuid_of(*card, own), !strcmp(own, wanted)) return SUCCESS;
    return NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Card *card, Card **whole) {
    CALL *whole = cards + 1; return is_slice(card) ? SUCCESS : INVALID;
}
int nvmlDeviceGetName(Card *card, char *text, unsigned size) { CALL strcpy(text, card->name); return SUCCESS; }
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) { CALL uuid_of(card, text); return SUCCESS; }
int nvmlDeviceGetUtilizationRates(Card *card, unsigned *rates) { WHOLE rates[0] = 90; rates[1] = 40; return SUCCESS; }
int nvmlDeviceGetMemoryInfo(Card *card, big *memory) { CALL memory[2] = card->bytes; return SUCCESS; }
int nvmlDeviceGetClockInfo(Card *card, unsigned kind, unsigned *clock) {
    WHOLE *clock = kind == 2 ? 5000 : set("CLOCK") ? atoi(getenv("CLOCK")) : card->megahertz; return SUCCESS;
}
int nvmlDeviceGetDefaultApplicationsClock(Card *card, unsigned kind, unsigned *clock) { WHOLE *clock = card->megahertz; return SUCCESS; }
int nvmlDeviceGetMaxClockInfo(Card *card, unsigned kind, unsigned *clock) { WHOLE *clock = card->megahertz; return SUCCESS; }
int nvmlDeviceGetTemperature(Card *card, unsigned sensor, unsigned *degrees) { WHOLE *degrees = 61; return SUCCESS; }
int nvmlDeviceGetTemperatureV(Card *card, int *reading) { WHOLE reading[2] = 61; return SUCCESS; }
int nvmlDeviceGetPowerUsage(Card *card, unsigned *milliwatts) { WHOLE *milliwatts = card->watts * 500; return SUCCESS; }
int nvmlDeviceGetEnforcedPowerLimit(Card *card, unsigned *milliwatts) { WHOLE *milliwatts = card->watts * 1000; return SUCCESS; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, big *bits) {
    WHOLE *bits = set("REASONS") ? atoi(getenv("REASONS")) : 0; return SUCCESS;
}
int nvmlDeviceGetCurrentClocksEventReasons(Card *card, big *bits) { CALL return nvmlDeviceGetCurrentClocksThrottleReasons(card, bits); }
int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *count, void *processes) {
    CALL
    *count = set("PROCESSES") ? atoi(getenv("PROCESSES")) : 0;
    return *count && !processes ? TOO_SMALL : SUCCESS;
}
/* Half the power limit, by the test's clock in NOW, and brought up to date once every TICK ms. */
int nvmlDeviceGetTotalEnergyConsumption(Card *card, big *millijoules) {
    WHOLE
    big now = set("NOW") ? atoll(getenv("NOW")) : 0, tick = set("TICK") ? atoll(getenv("TICK")) : 100;
    *millijoules = now / tick * tick * card->watts / 2;
    return SUCCESS;
}

static Card *visible[3];
static int seen;
int cuInit(unsigned flags) {
    char given[256], own[96];
    strcpy(given, getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0,1");
    seen = 0;
    for (char *word = strtok(given, ","); word; word = strtok(NULL, ",")) {
        if (*word == '0' || *word == '1') visible[seen++] = cards + ('1' - *word);
        for (Card *card = cards; card < cards + 3; ++card)
            if (uuid_of(card, own), !strncmp(own, word, strlen(word))) visible[seen++] = card;
    }
    return seen ? 0 : 100;
}
int cuDeviceGetCount(int *count) { *count = seen; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *bytes, int device) { memset(bytes, visible[device]->mark, 16); return 0; }
