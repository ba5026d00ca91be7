#include "evaluator.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "macho.h"

enum { LOAD, RUN };
enum { DONE, CRASH, FAILURE };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *to, *from;

// Not exit(), whose handlers would wait for the queue that is calling this.
static void give_up(const char *reason) {
  fprintf(stderr, "emulator: %s\n", reason);
  _exit(EXIT_HOST_GAP);
}

static void send_word(uint64_t word) { fwrite(&word, sizeof word, 1, to); }

static void send_bytes(const char *bytes, uint64_t size) {
  send_word(size);
  fwrite(bytes, 1, size, to);
}

static void receive(void *bytes, uint64_t size) {
  if (fread(bytes, 1, size, from) != size) give_up("the evaluator has ended");
}

static uint64_t receive_word(void) {
  uint64_t word;
  receive(&word, sizeof word);
  return word;
}

static void begin(uint64_t request) {
  pthread_mutex_lock(&lock);
  if (!to) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("METALSAFE_EMULATOR_SOCKET"));
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(descriptor, (void *)&address, sizeof address)) give_up("the evaluator cannot be reached");
    to = fdopen(descriptor, "w");
    from = fdopen(descriptor, "r");
  }
  send_word(request);
}

static void require_success(void) {
  fflush(to);
  uint64_t outcome = receive_word();
  if (outcome == DONE) return;
  uint64_t size = receive_word();
  char *reason = calloc(1, size + 1);
  receive(reason, size);
  if (outcome == FAILURE) give_up(reason);
  fprintf(stderr, "emulator: macOS aborts on %s\n", reason);
  abort();
}

uint64_t load_program(string *text) {
  begin(LOAD);
  send_bytes(string_data(text), string_size(text));
  require_success();
  uint64_t number = receive_word();
  pthread_mutex_unlock(&lock);
  return number;
}

void run_program(uint64_t number, id inputs, id outputs) {
  begin(RUN);
  send_word(number);
  send_word(inputs->count);
  for (uint64_t i = 0; i < inputs->count; i++) {
    id buffer = inputs->items[i]->parent;
    send_bytes(buffer->bytes, buffer->count);
    release(buffer);
  }
  send_word(outputs->count);
  require_success();
  for (uint64_t i = 0; i < outputs->count; i++) {
    id buffer = outputs->items[i]->parent;
    uint64_t size = receive_word();
    if (size > buffer->count) give_up("a result does not fit its buffer");
    receive(buffer->bytes, size);
    release(buffer);
  }
  pthread_mutex_unlock(&lock);
}
