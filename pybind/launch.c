// Launches of users' kernels. Python's cost per argument would double a launch's, so the common arguments are read
// here: numbers, plain torch tensors, and contiguous arrays of CuPy's and our own.
#include "binding.h"

// What `kinds` maps a type to. _kernel.py has the same numbers.
enum { OTHER, CUPY_ARRAY, OWN_ARRAY, INTEGER, REAL };

// Set by gk_bind_launch.
static PyObject *kinds;    // a dict, which Python adds to
static PyObject *dtypes;   // from NumPy's dtypes to GK_ numbers
static PyObject *entered;  // () gives the gokern.Streams in use
static PyObject *streams;  // a list that holds CuPy's get_current_stream once CuPy has been seen

enum { DATA, PTR, DEVICE_ID, DTYPE, CONTIGUOUS, DIRECT, HOLD, BLOCK, SOLE, NAMES };
static PyObject *names[NAMES];

PyObject *gk_bind_launch(PyObject *module, PyObject *args) {
  static const char *words[NAMES] = {"data",    "ptr",   "device_id", "dtype", "_c_contiguous",
                                     "_direct", "_hold", "block",     "sole"};
  for (int i = 0; i < NAMES; ++i)
    if (!(names[i] = PyUnicode_InternFromString(words[i]))) return NULL;
  if (!PyArg_ParseTuple(args, "O!O!OO!", &PyDict_Type, &kinds, &PyDict_Type, &dtypes, &entered, &PyList_Type, &streams))
    return NULL;
  Py_INCREF(args);  // keeps them for good
  Py_RETURN_NONE;
}

// These three take NULL for an earlier failure, and `step` and `finish` consume their object.

static PyObject *attribute(PyObject *object, int name) { return object ? PyObject_GetAttr(object, names[name]) : NULL; }

static PyObject *step(PyObject *object, int name) {
  PyObject *found = attribute(object, name);
  Py_XDECREF(object);
  return found;
}

static int finish(PyObject *object, int64_t *number) {
  int found = object && PyLong_Check(object) && ((*number = PyLong_AsLongLong(object)) != -1 || !PyErr_Occurred());
  Py_XDECREF(object);
  return found;
}

// A contiguous array is all the same to a kernel, so it is described as having no axes.
static int place(gk_value *value, int *device, int64_t address, int64_t dtype, int64_t here) {
  value->rank = value->swapped = value->read_only = value->stream = 0;
  value->kind = GK_ARRAY, value->dtype = dtype, value->data = (void *)address;
  if (*device == GK_ANY_DEVICE) *device = here;
  return *device == here;
}

static int read_cupy(PyObject *array, gk_value *value, int *device) {
  int64_t contiguous, address, here, code;
  if (!finish(attribute(array, CONTIGUOUS), &contiguous) || !contiguous) return 0;
  PyObject *dtype = attribute(array, DTYPE), *data = dtype ? attribute(array, DATA) : NULL;
  int found = finish(attribute(data, PTR), &address) && finish(attribute(data, DEVICE_ID), &here) &&
              finish(Py_XNewRef(PyDict_GetItem(dtypes, dtype)), &code) && place(value, device, address, code, here);
  Py_XDECREF(dtype);
  Py_XDECREF(data);
  return found;
}

// Takes an Array that has only ever been on the default stream, which needs no bookkeeping.
static int read_own(PyObject *array, gk_value *value, int *device) {
  int64_t sole, facts[3];
  if (!finish(step(step(attribute(array, HOLD), BLOCK), SOLE), &sole) || sole != 0) return 0;
  PyObject *direct = attribute(array, DIRECT);
  int found = direct && PyTuple_CheckExact(direct);
  for (int i = 0; found && i < 3; ++i) found = finish(Py_XNewRef(PyTuple_GetItem(direct, i)), &facts[i]);
  Py_XDECREF(direct);
  return found && place(value, device, facts[0], facts[1], facts[2]);
}

static int read_number(PyObject *number, gk_value *value) {
  int found = number && gk_read_plain(number, value);
  Py_XDECREF(number);
  return found;
}

static int read_sizes(PyObject *sizes, int64_t *three) {
  three[1] = three[2] = 1;
  if (!PyTuple_CheckExact(sizes)) return PyLong_CheckExact(sizes) && finish(Py_NewRef(sizes), three);
  Py_ssize_t count = PyTuple_Size(sizes);
  for (int i = 0; i < count; ++i)
    if (i == 3 || !finish(Py_NewRef(PyTuple_GetItem(sizes, i)), three + i)) return 0;
  return count > 0;
}

static int outside_streams(void) {
  PyObject *all = PyObject_CallNoArgs(entered);
  int none = all && PyTuple_CheckExact(all) && PyTuple_Size(all) == 0;
  Py_XDECREF(all);
  return none;
}

// Reads the arguments and their streams. `tensors` gets a bit for each torch tensor.
static int read_arguments(gk_call *call, PyObject *args, uint64_t *tensors) {
  uint64_t cupys = 0, owns = 0;
  call->device = GK_ANY_DEVICE;
  for (int i = 0; i < call->args; ++i) {
    PyObject *arg = PyTuple_GetItem(args, i);
    gk_value *value = &call->values[i];
    if (gk_read_plain(arg, value)) {
      if (value->kind == GK_TEXT) return 0;
      continue;
    }
    PyObject *kind = PyDict_GetItem(kinds, (PyObject *)Py_TYPE(arg));
    int found;
    switch (kind ? PyLong_AsLong(kind) : OTHER) {
      case CUPY_ARRAY: found = read_cupy(arg, value, &call->device), cupys |= 1ull << i; break;
      case OWN_ARRAY: found = read_own(arg, value, &call->device), owns |= 1ull << i; break;
      case INTEGER: found = read_number(PyNumber_Index(arg), value); break;
      case REAL: found = read_number(PyNumber_Float(arg), value); break;
      default: found = gk_take_tensor(arg, value, &call->device), *tensors |= 1ull << i;
    }
    if (!found) return 0;
  }
  uintptr_t of_torch = 0;
  int64_t of_cupy = 0;
  if (call->device < 0 || (owns && !outside_streams()) || (*tensors && !gk_torch_stream(call->device, &of_torch)) ||
      (cupys && !finish(step(PyObject_CallFunction(PyList_GetItem(streams, 0), "i", call->device), PTR), &of_cupy)))
    return 0;
  call->stream = 0;
  for (int i = call->args - 1; i >= 0; --i) {  // the first array with a current stream leads
    if (*tensors >> i & 1) call->stream = call->values[i].stream = of_torch;
    if (cupys >> i & 1) call->stream = call->values[i].stream = of_cupy;
  }
  return 1;
}

// launch(name, numbers, grid, block, args, shared_mem), where `numbers` has the kernel's number on each GPU that it
// is loaded on. Returns False, having done nothing, if the launch needs the general road.
PyObject *gk_launch_direct(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  enum { NAME, NUMBERS, GRID, BLOCK_SIZES, ARGS, SHARED, COUNT };
  if (count != COUNT || !kinds) return PyErr_Format(PyExc_TypeError, "launch takes %d arguments", COUNT);
  gk_call call;
  uint64_t tensors = 0;
  int direct = PyTuple_CheckExact(given[ARGS]) && PyTuple_Size(given[ARGS]) <= GK_MAX_ARGS;
  call.args = direct ? PyTuple_Size(given[ARGS]) : 0;
  direct = direct && read_sizes(given[GRID], call.grid) && read_sizes(given[BLOCK_SIZES], call.block) &&
           finish(Py_NewRef(given[SHARED]), &call.shared) && gk_read_text(given[NAME], &call.name) == 0 &&
           read_arguments(&call, given[ARGS], &tensors);
  PyObject *device = direct ? PyLong_FromLong(call.device) : NULL;
  direct = device && finish(Py_XNewRef(PyDict_GetItem(given[NUMBERS], device)), &call.kernel);
  Py_XDECREF(device);
  if (!direct) {
    PyErr_Clear();
    Py_RETURN_FALSE;
  }
  int status = gk_cross(gkLaunch, &call);
  if (status != GK_INTEGER) return status == GK_FAILED ? gk_raise(&call) : NULL;
  for (int i = 0; i < call.args; ++i)
    if ((tensors & call.answer) >> i & 1 && gk_mark_written(PyTuple_GetItem(given[ARGS], i)) < 0) return NULL;
  Py_RETURN_TRUE;
}

// launch_operands(name, number, stream, grid, block, values, shared_mem), with three sizes each for grid and block.
PyObject *gk_launch_operands(PyObject *module, PyObject *args) {
  gk_call call;
  PyObject *name, *values;
  unsigned long long stream;
  if (!PyArg_ParseTuple(args, "ULK(LLL)(LLL)O!L", &name, &call.kernel, &stream, call.grid, call.grid + 1, call.grid + 2,
                        call.block, call.block + 1, call.block + 2, &PyTuple_Type, &values, &call.shared) ||
      gk_read_text(name, &call.name) < 0 || (call.args = gk_read_values(values, 0, call.values, GK_MAX_ARGS)) < 0)
    return NULL;
  call.stream = stream;
  int status = gk_cross(gkLaunch, &call);
  if (status != GK_INTEGER) return status == GK_FAILED ? gk_raise(&call) : NULL;
  Py_RETURN_NONE;
}
