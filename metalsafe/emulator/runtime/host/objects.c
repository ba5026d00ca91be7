// The Objective-C runtime and libdispatch. Only the bytes of buffers are ever freed.
#include "objects.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

id new(void) {
  id made = calloc(1, sizeof *made);
  made->references = 1;
  return made;
}

id retain(id object) {
  if (object) __atomic_add_fetch(&object->references, 1, __ATOMIC_SEQ_CST);
  return object;
}

void release(id object) {
  if (object && !__atomic_sub_fetch(&object->references, 1, __ATOMIC_SEQ_CST) && object->owns_bytes) free(object->bytes);
}

id new_array(uint64_t count, id *items) {
  id made = new();
  made->items = memcpy(malloc(count * sizeof(id)), items, count * sizeof(id));
  made->count = count;
  return made;
}

REPLACE(id, new_initialized, "objc_opt_new", void) { return new(); }
REPLACE(id, autorelease, "objc_autorelease", id object) { return object; }
REPLACE(id, send_super, "objc_msgSendSuper2", id *receiver) { return *receiver; }
REPLACE(void, pool_push, "objc_autoreleasePoolPush", void) {}
REPLACE(void, pool_pop, "objc_autoreleasePoolPop", void) {}
REPLACE(void, dispose, "_Block_object_dispose", void) {}

// A serial dispatch queue that is only ever waited for is a lock.
REPLACE(void *, make_queue, "dispatch_queue_create", void) { return calloc(1, sizeof(pthread_mutex_t)); }
REPLACE(void, drop_queue, "dispatch_release", void) {}
REPLACE(void, run_now, "dispatch_sync", pthread_mutex_t *queue, struct block *block) {
  pthread_mutex_lock(queue);
  block->invoke(block, NULL, 0);
  pthread_mutex_unlock(queue);
}
REPLACE(void, run_once, "dispatch_once", long *flag, struct block *block) { once(flag, block, (void *)block->invoke); }
