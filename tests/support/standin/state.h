// What the stand-in's driver calls are written with. A new call begins with ENTER, checks its use with
// REQUIRE, and notes whatever a test may want to see.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
  SUCCESS,
  INVALID_VALUE,
  OUT_OF_MEMORY,
  NOT_INITIALIZED,
  NO_DEVICE = 100,
  INVALID_DEVICE,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_ISOLATION = 905,
  CAPTURE_IMPLICIT
};

// Settings, which Python reads and writes by name.
extern long standin_gpus, standin_sms, standin_arch, standin_version, standin_memory, standin_pools;
extern long standin_busy;       // no event completes
extern long standin_stuck;      // nor does any call that waits for the GPU
extern long standin_forks;      // a stream may join a capture
extern long standin_pool_idle;  // bytes that have been freed, but not yet given back by the pools
extern long standin_fault;      // the error of a kernel that has faulted, which every later use returns

// Python has these in the same order.
typedef enum { DEVICE, PINNED, POOL, STREAM, EVENT, MODULE, FUNCTION, GRAPH, EXECUTABLE } kind;

// Anything that the driver hands out. Its handle is its address, or for memory, that of its data.
typedef struct object {
  struct object *next;
  kind kind;
  int gpu;
  char *data;  // memory, a module's text or a function's name
  size_t bytes;
  int blocking, capturing;  // of a stream; the second also of memory
  uintptr_t recorded_on;    // of an event
  int shared_limit;         // of a function
} object;

extern object *objects;  // those that are live

object *create(kind kind, int gpu, size_t bytes);
object *find(kind kind, uintptr_t handle);
object *find_memory(uintptr_t address, size_t bytes);
void destroy(object *o);
long standin_live_bytes(kind kind);

enum { MAX_GPUS = 8, MAX_DEPTH = 16, RELAXED = 2 };

// A context is an element of this array: each GPU's primary one, then a green one, then one of the program's own. A
// green one holds its number of SMs. Each thread has a stack of them, and a capture mode.
extern long contexts[3 * MAX_GPUS];
extern __thread long *stack[MAX_DEPTH];
extern __thread int depth, capture_mode;
extern int initialised, forked;

// The GPU of the thread's context, or -1.
int standin_current(void);

// What a call needs and does.
enum {
  ANY_TIME = 0,
  STARTED = 1,              // needs cuInit
  STICKY = 2 | STARTED,     // fails once a kernel has faulted
  IN_CONTEXT = 4 | STICKY,  // needs a current context
  UNSAFE = 8 | IN_CONTEXT,  // breaks any capture, unless the thread's mode is relaxed
  BLOCKING = 16 | UNSAFE,   // makes the host wait for the GPU
};

// Waits, without the lock, while the GPU is stuck.
void stall(void);

// Takes the lock, so it is for use before ENTER.
int is_pageable(uintptr_t address);

int enter(const char *name, int traits);
void leave(int *status);
int misuse(int status, const char *what);

// Add a field to the call's entry in the log.
void note(const char *key, uint64_t value);
void note_json(const char *key, const char *format, ...);

// Takes the one lock and opens an entry in the log, both until the call returns.
#define ENTER(traits)                                                    \
  __attribute__((cleanup(leave))) int entered = enter(__func__, traits); \
  if (entered) return entered

// A broken requirement is the caller's bug, and fails the test even if the caller ignores the status.
#define REQUIRE(condition, status) \
  if (!(condition)) return misuse(status, #condition)

// Checks that work may be queued on a stream, and notes it.
int use_stream(uintptr_t stream);
#define USE_STREAM(stream) \
  for (int refused = use_stream(stream); refused;) return refused

int is_capturing(uintptr_t stream);
