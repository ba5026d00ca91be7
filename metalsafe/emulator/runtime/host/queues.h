// Metal's command queues and event listeners. Each has a thread, so that its work is asynchronous, as on a GPU.
#pragma once
#include "objects.h"

struct job {
  enum { COPY, FILL, SIGNAL, WAIT, NOTIFY, RUN } kind;
  id source, target;  // the buffers of COPY and FILL, or the arrays of tensors of RUN
  uint64_t source_offset, target_offset, size;
  id event;
  uint64_t value;  // the event's value, the byte to fill with, or the program's number
  struct block *block;
  struct job *next;
};

// Starts the thread of a queue or a listener, and gives it back.
id start_queue(id queue);

// Appends a job to a command buffer or a queue, and gives that back.
id add_job(id list, struct job job);

// Moves a command buffer's jobs to its queue. The buffer is an event too, which reaches 1 when they are done.
void commit(id commands);

void await(id event, uint64_t value);
