// One structure stands for every Objective-C object that the plugin meets.
#pragma once
#include <stdint.h>

#include "runtime.h"

typedef struct object *id;
struct object {
  void *isa, *stream;  // the plugin's own class keeps its one field here
  long references;
  uint64_t count;  // an array's items, a buffer's bytes, an event's value, or a program's number
  char *bytes;
  _Bool owns_bytes;
  id *items;                 // of an array
  id parent;                 // a command buffer's queue, or a tensor's buffer
  struct job *first, *last;  // what a command buffer or a queue has yet to do
};

struct block {
  void *isa;
  int flags, unused;
  void (*invoke)(struct block *, id, uint64_t);
  struct { long unused, size; } *descriptor;
};

id new(void) __asm__("runtime.objc_alloc");
id retain(id object) __asm__("runtime.objc_retain");
void release(id object) __asm__("runtime.objc_release");
id new_array(uint64_t count, id *items);
