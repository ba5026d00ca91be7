// The messages that the plugin sends to Foundation, Metal and MPSGraph.
#define _GNU_SOURCE
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "evaluator.h"
#include "macho.h"
#include "queues.h"

enum { UNWRITTEN = 0x5A };  // fills a new buffer, so that reading it too early shows

static struct object device = {.bytes = "Apple GPU (emulated)"};

REPLACE(id, all_devices, "MTLCopyAllDevices", void) { return new_array(1, &(id){&device}); }

static id made_of(struct object fields) {
  fields.references = 1;
  return memcpy(new(), &fields, sizeof fields);
}

static id set_item(id array, uint64_t index, id item) {
  if (index >= array->count) array->items = realloc(array->items, (array->count = index + 1) * sizeof(id));
  return array->items[index] = item;
}

static id wrap_buffer(id tensor, id buffer) {
  if (!buffer) {
    warnx("MPSGraphTensorData was given no buffer");
    abort();
  }
  tensor->parent = retain(buffer);
  return tensor;
}

static struct block *copy_block(struct block *block) {
  return memcpy(malloc(block->descriptor->size), block, block->descriptor->size);
}

#define ON(name) if (!strcmp(selector, name))

// An argument is an object or a number, as the selector says.
typedef union { id object; uint64_t number; void *pointer; } argument;

REPLACE(void *, send_message, "objc_msgSend", id self, const char *selector, argument a, argument b, argument c, argument d, argument e) {
  if (!self) return NULL;

  // The plugin's own class
  ON("metalStream") return self->stream;
  ON("initWithMetalStream:") return self->stream = a.pointer, self;

  // Foundation
  ON("init") return self;
  ON("UTF8String") return self->bytes;
  ON("cStringUsingEncoding:") return self->bytes;
  ON("containsString:") return NULL;  // asks whether the GPU is one to pass over
  ON("count") return (void *)self->count;
  ON("numberWithInt:") return made_of((struct object){.count = (int)a.number});
  ON("dataWithBytes:length:") return new();
  ON("arrayWithCapacity:") return new();
  ON("arrayWithObjects:count:") return new_array(b.number, a.pointer);
  ON("objectAtIndexedSubscript:") return self->items[a.number];
  ON("setObject:atIndexedSubscript:") return set_item(self, b.number, a.object);

  // The device and its buffers
  ON("device") return &device;
  ON("name") return self;
  ON("recommendedMaxWorkingSetSize") return (void *)(8UL << 30);
  ON("currentAllocatedSize") return NULL;
  ON("contents") return self->bytes;
  ON("length") return (void *)self->count;
  ON("newBufferWithLength:options:")
    return made_of((struct object){.bytes = memset(valloc(a.number), UNWRITTEN, a.number), .count = a.number, .owns_bytes = 1});
  ON("newBufferWithBytesNoCopy:length:options:deallocator:") return made_of((struct object){.bytes = a.pointer, .count = b.number});

  // Commands
  ON("newCommandQueue") return start_queue(new());
  ON("commandBufferFromCommandQueue:") return made_of((struct object){.parent = a.object});
  ON("blitCommandEncoder") return self;
  ON("endEncoding") return self;
  ON("copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:")
    return add_job(self, (struct job){COPY, retain(a.object), retain(c.object), b.number, d.number, e.number});
  ON("fillBuffer:range:value:")
    return add_job(self, (struct job){FILL, .target = retain(a.object), .target_offset = b.number, .size = c.number, .value = (uint8_t)d.number});
  ON("commit") return commit(self), self;
  ON("waitUntilCompleted") return await(self, 1), self;

  // Events
  ON("newEvent") return new();
  ON("newSharedEvent") return new();
  ON("signaledValue") return (void *)self->count;
  ON("encodeSignalEvent:value:") return add_job(self, (struct job){SIGNAL, .event = a.object, .value = b.number});
  ON("encodeWaitForEvent:value:") return add_job(self, (struct job){WAIT, .event = a.object, .value = b.number});
  ON("initWithDispatchQueue:") return start_queue(self);
  ON("notifyListener:atValue:block:")
    return add_job(a.object, (struct job){NOTIFY, .event = self, .value = b.number, .block = copy_block(c.pointer)});

  // MPSGraph
  ON("setPreferredDevice:") return self;
  ON("setAllowedComputeDevices:") return self;
  ON("setCompilationDescriptor:") return self;
  ON("setCompletionHandler:") return self;
  ON("feedTensors") return new();
  ON("targetTensors") return new();
  ON("initWithMLIRBytecode:executableDescriptor:") return self->count = load_program(printed_module()), self;
  ON("initWithMTLBuffer:shape:dataType:") return wrap_buffer(self, a.object);
  ON("encodeToCommandBuffer:inputsArray:resultsArray:executionDescriptor:")
    return add_job(a.object, (struct job){RUN, b.object, c.object, .value = self->count});

  warnx("the host lacks the selector %s", selector);
  _exit(EXIT_HOST_GAP);
}
