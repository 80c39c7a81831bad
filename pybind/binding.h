// What the C files of the extension share. Functions that return int give -1 with an exception set.
#pragma once
#include <Python.h>

#include "call.h"
#include "dlpack.h"

// Each file calls only those above it here, and module.c calls them all.

// values.c

// Reads None, an int, a float or a str. Returns 0, with no exception, for anything else.
int gk_read_plain(PyObject *object, gk_value *value);

// Reads those, bytes, or an Operand tuple.
int gk_read_value(PyObject *object, gk_value *value);

// Reads a tuple's items from `first` on, and returns how many.
int gk_read_values(PyObject *tuple, int first, gk_value *values, int most);

// Reads a service's name and arguments from a tuple's item `first` on.
int gk_read_service(PyObject *tuple, int first, gk_call *call);

int gk_read_text(PyObject *object, gk_text *text);

// Returns a tuple of the numbers, each divided by `unit`.
PyObject *gk_tuple(const int64_t *numbers, int count, int64_t unit);

// cross.c

// Takes (json.loads, the exception for each fault.Kind).
int gk_bind_answers(PyObject *args);

int gk_watch_forks(void);

// Whether this copy of the library belongs to the process that was forked.
extern int gk_forked;

// Runs an export of Go without the GIL, and returns its status. Refuses in a forked child.
int gk_cross(int (*export)(gk_call *), gk_call *call);

// Sets the exception of a call that GK_FAILED, and returns NULL.
PyObject *gk_raise(gk_call *call);

// Returns what Go has answered. An error's message begins with the call's name if `named`.
PyObject *gk_answer(gk_call *call, int status, int named);

// resources.c

int gk_bind_resources(void);
PyObject *gk_acquire(PyObject *module, PyObject *args);
PyObject *gk_keep(PyObject *module, PyObject *args);

// dlpack.c

// Describes a tensor whose device the caller looks at. Returns 0 if its type or rank is not one of ours.
int gk_read_dlpack(const dl_tensor *tensor, gk_value *value);

PyObject *gk_import_dlpack(PyObject *module, PyObject *capsule);
PyObject *gk_export_dlpack(PyObject *module, PyObject *args);

// results.c

// All of a call's arguments that its results' layouts depend on.
enum { GK_SHAPE_WORDS = 47 };
typedef struct {
  int64_t count, words[GK_SHAPE_WORDS];
} gk_shapes;

// Returns 0 if they do not fit.
int gk_read_shapes(const gk_call *call, gk_shapes *shapes);

// Returns what was last remembered, or NULL with no exception.
PyObject *gk_recall_layouts(PyObject *name, const gk_shapes *shapes);

void gk_remember_layouts(PyObject *name, const gk_shapes *shapes, PyObject *layouts);

// autograd.c

PyObject *gk_bind_recorder(PyObject *module, PyObject *args);

// Returns what records an operation's calls. NULL, perhaps with an exception set, leaves the call to the slow path.
PyObject *gk_find_recorder(PyObject *name);

// Returns a call's result once autograd has recorded it.
PyObject *gk_record(PyObject *recorder, PyObject *result, PyObject *const *args, int count);

// The `forward` of the autograd function by which that is done.
PyObject *gk_forward(PyObject *module, PyObject *const *args, Py_ssize_t count);

// torch.c

PyObject *gk_bind_torch(PyObject *module, PyObject *args);

enum { GK_ANY_DEVICE = -2 };

// Describes a plain tensor, which must be on *device unless that is still GK_ANY_DEVICE. Returns 0, perhaps with an
// exception set, for anything else.
int gk_take_tensor(PyObject *object, gk_value *value, int *device);

// Gives torch's current stream, or returns 0 if torch is recording calls in a way that would miss ours.
int gk_torch_stream(int device, uintptr_t *stream);

// Lets autograd see that a tensor which it may have saved has changed.
int gk_mark_written(PyObject *tensor);

// Whether this thread certainly has no autocast.
int gk_autocast_is_off(void);

// Runs a call on plain torch tensors. Returns NULL with no exception for one that needs the slow path.
PyObject *gk_call_torch(PyObject *name, PyObject *out, PyObject *variant, PyObject *const *args, int count);

// launch.c

PyObject *gk_slot_reader(PyObject *module, PyObject *unused);
PyObject *gk_tuning_key(PyObject *module, PyObject *const *given, Py_ssize_t count);

PyObject *gk_bind_launch(PyObject *module, PyObject *args);
PyObject *gk_launcher(PyObject *module, PyObject *kernel);
PyObject *gk_launch_operands(PyObject *module, PyObject *args);
