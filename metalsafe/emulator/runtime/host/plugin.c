// A Linux arm64 library whose GetPjrtApi is that of Apple's plugin.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "dump.h"
#include "macho.h"
#include "runtime.h"

enum { PRINTED = 0x7fff0000 };  // in place of a file descriptor

static __thread string printed;

string *printed_module(void) { return &printed; }

REPLACE(ssize_t, write_or_keep, "write", int descriptor, const char *text, size_t size) {
  if (descriptor != PRINTED) return write(descriptor, text, size);
  string_append(&printed, text, size);
  return size;
}

// The plugin reads this variable as a compilation begins. What a failed one has printed is dropped then.
REPLACE(char *, variable, "getenv", const char *name) {
  if (!strcmp(name, "JAX_METAL_DUMP") && string_size(&printed)) {
    if (string_data(&printed) != printed.small.data) free(printed.large.data);
    printed = (string){0};
  }
  return getenv(name);
}

static void *resolve(const char *name) {
  char key[1024];
  snprintf(key, sizeof key, "runtime.%s", name);
  void *replaced = dlsym(RTLD_DEFAULT, key);
  snprintf(key, sizeof key, " %s ", name);
  return replaced ?: system_import(key) ?: darwin_import(name);
}

// MLIR prints to llvm::errs(), a stream that holds its file descriptor after ten other words.
static void print_to_memory(void) {
  int *field = ((int *(*)(void))macho_symbol("_ZN4llvm4errsEv"))() + 10;
  while (*field != STDERR_FILENO) field++;
  *field = PRINTED;
}

// As in the compiler's host. MLIR's thread pool would need std::future.
static void compile_in_one_thread(void) {
  uint32_t *code = macho_symbol("_ZN4mlir11MLIRContext23isMultithreadingEnabledEv");
  uintptr_t page = getpagesize();
  if (mprotect((void *)((uintptr_t)code & -page), 2 * page, PROT_READ | PROT_WRITE | PROT_EXEC)) err(EXIT_HOST_GAP, "mprotect");
  code[0] = 0x52800000;  // mov w0, #0
  code[1] = 0xd65f03c0;  // ret
  __builtin___clear_cache((char *)code, (char *)(code + 2));
}

const void *GetPjrtApi(void) {
  static const void *(*get_api)(void);
  if (!get_api) {
    macho_load(getenv("METALSAFE_EMULATOR_LIBRARY"), resolve);
    macho_initialize();
    switch_on_dump();
    print_to_memory();
    compile_in_one_thread();
    get_api = macho_symbol("GetPjrtApi");
  }
  return get_api();
}
