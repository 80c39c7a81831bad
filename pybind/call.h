// What C hands to Go: a call, with every argument reduced to plain data.
#pragma once
#include <stdint.h>

#include "../gokern/internal/driver/launch.h"
#include "dtypes.h"

enum { GK_MAX_RANK = 64, GK_CPU = -1 };

// The most of a kernel's arguments and, as ops.MaxBuffers in Go, of an operation's arguments and results together.
enum { GK_MAX_ARGS = 64 };

// As a call's `outs`, asks for the layouts of its results.
enum { GK_UNALLOCATED = -1 };

// As ops.Kind in Go.
enum { GK_NONE, GK_ARRAY, GK_INT, GK_FLOAT, GK_TEXT };

// As fault.Value and fault.NoDevice in Go.
enum { GK_BAD_VALUE = 2, GK_NO_DEVICE = 6 };

typedef struct {
  const char *data;
  int64_t size;
} gk_text;

typedef struct {
  int kind, dtype, rank, swapped, read_only;
  void *data;
  uintptr_t stream;
  int64_t number;  // an integer, or the bits of a double
  gk_text text;
  int64_t shape[GK_MAX_RANK], strides[GK_MAX_RANK];  // strides in bytes
} gk_value;

typedef struct {
  gk_text name, variant;
  int device, on_host, row_major;
  uintptr_t stream;
  void *scratch;
  int compile;                                // for gkExplain
  int64_t kernel, grid[3], block[3], shared;  // for gkLaunch
  int args, outs;

  uint64_t mutated;  // from Go: a bit for each argument that the operation writes
  int64_t answer;
  // Text from malloc. Were it a pointer, Go's write barrier would hand whatever it held before to the garbage
  // collector.
  uintptr_t reply;
  int left;  // Go has left `launch` for C to run
  gk_launch launch;
  int interrupted;  // for gkResume

  gk_value values[GK_MAX_ARGS + 1];  // the arguments, then the outputs or the reference that gk_keep adds
} gk_call;

// What Go answers. gkLaunch gives the integer with a bit for each argument that the kernel may write.
enum {
  GK_DONE,
  GK_FAILED,         // answer is the kind of error, and reply its message
  GK_NEEDS_RESULTS,  // answer is how many, and the values after the arguments have their layouts
  GK_NEEDS_SCRATCH,  // answer is the bytes
  GK_RUNNING,        // answer is for gkResume, which must be called until it answers otherwise
  GK_INTEGER,        // in answer
  GK_JSON            // in reply
};

// The exports of exports.go. None needs the GIL.
int gkExecute(gk_call *call);
int gkResume(gk_call *call);
int gkExplain(gk_call *call);
int gkLaunch(gk_call *call);
int gkAsk(gk_call *call);
int gkLaunchFailed(gk_call *call);  // words the driver's status, given in answer
void gkAttach(void);                // does nothing, once the runtime has started and met this thread
