// What the plugin's PJRT runtime needs beyond its compiler. ../../host has the loader and the compiler's imports.
#pragma once
#include "darwin.h"

// Like DEFINE, but takes the place of the compiler host's one-thread version of the import.
#define REPLACE(type, function, name, ...) \
  type function(__VA_ARGS__) __asm__("runtime." name); \
  type function(__VA_ARGS__)

// An import that is Linux's own function or does nothing, or NULL. `key` is its name between spaces.
void *system_import(const char *key);

// std::call_once.
void once(long *flag, void *argument, void (*run)(void *)) __asm__("runtime._ZNSt3__111__call_onceERVmPvPFvS2_E");

// The text of the MPS module that this thread has just compiled.
string *printed_module(void);
