#include "dump.h"

#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "macho.h"

// Replaces one instruction of the plugin, in memory, by a no-op.
static void skip_instruction(const char *function, size_t offset, uint32_t expected) {
  uint32_t *instruction = (uint32_t *)((char *)macho_symbol(function) + offset);
  uintptr_t page = getpagesize();
  if (*instruction != expected || mprotect((void *)((uintptr_t)instruction & -page), page, PROT_READ | PROT_WRITE | PROT_EXEC))
    errx(EXIT_HOST_GAP, "unexpected code in %s", function);
  *instruction = 0xd503201f;
  __builtin___clear_cache((char *)instruction, (char *)(instruction + 1));
}

void switch_on_dump(void) {
  // The dump needs this variable and verbose logging at one place.
  setenv("JAX_METAL_DUMP", "1", 1);
  *(char *)macho_symbol("_ZZZ19compileMlirHLOToMPSENK3$_2clEiPKcE17vmodule_activated") = 1;
  *(char *)macho_symbol("_ZGVZZ19compileMlirHLOToMPSENK3$_2clEiPKcE17vmodule_activated") = 1;
  // Its "local scope" flag would leave out the data of folded constants.
  skip_instruction("_ZN4mlir9Operation4dumpEv", 0x28, 0x321b0108);
  // The dumps after a failure can crash on the broken module, which a Mac would never print.
  skip_instruction("compileMlirHLOToMPS", 0x2e8, 0x95171ed7);
  skip_instruction("compileMlirHLOToMPS", 0x400, 0x95171e91);
}
