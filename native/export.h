// Marks the functions that Python calls. All else is hidden, so that several builds can share a process.
#pragma once

#ifdef _WIN32
#define FITSERVE_EXPORT extern "C" __declspec(dllexport)
#else
#define FITSERVE_EXPORT extern "C" __attribute__((visibility("default")))
#endif
