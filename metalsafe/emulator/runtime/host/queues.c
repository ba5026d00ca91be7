#include "queues.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "evaluator.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

void await(id event, uint64_t value) {
  pthread_mutex_lock(&lock);
  while (event->count < value) pthread_cond_wait(&changed, &lock);
  pthread_mutex_unlock(&lock);
}

static void raise_event(id event, uint64_t value) {
  pthread_mutex_lock(&lock);
  if (event->count < value) event->count = value;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

static void perform(struct job *job) {
  switch (job->kind) {
    case COPY:
      memmove(job->target->bytes + job->target_offset, job->source->bytes + job->source_offset, job->size);
      release(job->source);
      release(job->target);
      break;
    case FILL:
      memset(job->target->bytes + job->target_offset, job->value, job->size);
      release(job->target);
      break;
    case SIGNAL: raise_event(job->event, job->value); break;
    case WAIT: await(job->event, job->value); break;
    case NOTIFY:
      await(job->event, job->value);
      job->block->invoke(job->block, job->event, job->value);
      free(job->block);
      break;
    case RUN: run_program(job->value, job->source, job->target); break;
  }
}

static void *work(void *argument) {
  for (id queue = argument;;) {
    pthread_mutex_lock(&lock);
    while (!queue->first) pthread_cond_wait(&changed, &lock);
    struct job *job = queue->first;
    queue->first = job->next;
    pthread_mutex_unlock(&lock);
    perform(job);
    free(job);
  }
  return NULL;
}

id start_queue(id queue) {
  pthread_t thread;
  pthread_create(&thread, NULL, work, queue);
  return queue;
}

static void append(id list, struct job *first, struct job *last) {
  pthread_mutex_lock(&lock);
  *(list->first ? &list->last->next : &list->first) = first;
  list->last = last;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

id add_job(id list, struct job job) {
  struct job *kept = memcpy(malloc(sizeof job), &job, sizeof job);
  append(list, kept, kept);
  return list;
}

void commit(id commands) {
  add_job(commands, (struct job){SIGNAL, .event = commands, .value = 1});
  append(commands->parent, commands->first, commands->last);
  commands->first = NULL;
}
