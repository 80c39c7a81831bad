// What the C files of the extension share. Functions that return int give -1 with an exception set.
#pragma once
#include <Python.h>

#include "call.h"
#include "dlpack.h"

extern const int gk_itemsize[GK_DTYPES];

// module.c

// Runs an export of Go without the GIL, and returns its status. Refuses in a forked child.
int gk_cross(int (*export)(gk_call *), gk_call *call);

// Sets the exception of a call that GK_FAILED, and returns NULL.
PyObject *gk_raise(gk_call *call);

// values.c

// Reads None, an int, a float or a str. Returns 0, with no exception, for anything else.
int gk_read_plain(PyObject *object, gk_value *value);

// Reads those, or an Operand tuple.
int gk_read_value(PyObject *object, gk_value *value);

int gk_read_text(PyObject *object, gk_text *text);

// Returns a tuple of the numbers, each divided by `unit`.
PyObject *gk_tuple(const int64_t *numbers, int count, int64_t unit);

// dlpack.c

// Describes a tensor whose device the caller looks at. Returns 0 if its type or rank is not one of ours.
int gk_read_dlpack(const dl_tensor *tensor, gk_value *value);

PyObject *gk_peek_dlpack(PyObject *module, PyObject *capsule);
PyObject *gk_export_dlpack(PyObject *module, PyObject *args);

// torch.c

PyObject *gk_bind_torch(PyObject *module, PyObject *args);

// Runs a call on plain torch tensors. Returns NULL with no exception for one that needs the general road.
PyObject *gk_call_torch(PyObject *name, PyObject *out, PyObject *variant, PyObject *const *args, int count);
