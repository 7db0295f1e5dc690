// A libcuda.so.1 that does just enough for a device to open, and fails as FAKE_* variables say.
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

static int setting(const char* name, int usual) {
  const char* text = getenv(name);
  return text ? atoi(text) : usual;
}

static int give(int* out, int value) { return *out = value, 0; }

static const std::map<std::string, void*> functions = {
    {"cuInit", (void*)+[] { return setting("FAKE_INIT", 0); }},
    {"cuDriverGetVersion", (void*)+[](int* v) { return give(v, setting("FAKE_VERSION", 13000)); }},
    {"cuDeviceGetCount", (void*)+[](int* count) { return give(count, 1); }},
    {"cuDeviceGet", (void*)+[](int* device) { return give(device, 0); }},
    {"cuCtxGetDevice", (void*)+[](int* device) { return give(device, 0); }},
    {"cuDeviceGetName", (void*)+[](char* name) { return strcpy(name, "Fake"), 0; }},
    {"cuDeviceGetAttribute",
     (void*)+[](int* v, int which) { return give(v, which == 75 ? setting("FAKE_MAJOR", 9) : 5); }},
    {"cuLinkAddData", (void*)+[] { return setting("FAKE_LOAD", 0); }},
    {"cuStreamCreateWithPriority", (void*)+[](long* stream) { return *stream = 1 << 20, 0; }},
    {"cuMemHostAlloc", (void*)+[](void** at, size_t size) { return *at = malloc(size), 0; }},
    {"cuMemHostGetDevicePointer", (void*)+[](char** mapped, char* host) {
       if (!setting("FAKE_MAP", 0)) *mapped = host + setting("FAKE_MAP_OFFSET", 0);
       return setting("FAKE_MAP", 0);
     }},
};

extern "C" int cuGetProcAddress_v2(const char* name, void** function) {
  const auto found = functions.find(name);
  *function = found != functions.end() ? found->second : (void*)+[] { return 0; };
  if (!strcmp(name, "cuGetProcAddress")) *function = (void*)cuGetProcAddress_v2;
  return 0;
}
