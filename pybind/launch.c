// Launches of users' kernels. Python's cost per argument would double a launch's, so the common arguments are read
// here: numbers, plain torch tensors, and contiguous arrays of CuPy's and our own.
#include "binding.h"

#include <stdlib.h>
#include <string.h>
#include <structmember.h>

// What `kinds` maps a type to. _launch.py has the same numbers.
enum { OTHER, CUPY_ARRAY, OWN_ARRAY, INTEGER, REAL, NUMPY_INT32, NUMPY_FLOAT32 };

// Set by gk_bind_launch.
static PyObject *kinds;    // a dict, which Python adds to
static PyObject *dtypes;   // from NumPy's dtypes to GK_ numbers
static PyObject *entered;  // () gives the gokern.Streams in use
static PyObject *streams;  // a list that holds CuPy's get_current_stream once CuPy has been seen

enum { DATA, PTR, DEVICE_ID, DTYPE, CONTIGUOUS, DIRECT, HOLD, BLOCK, SOLE, LENDER, STREAM_PTR, SHARED_MEM, NAMES };
static PyObject *names[NAMES], *zero;

// Each attribute's descriptor in the type that it was last read from, which saves a lookup.
typedef struct {
  PyObject *type, *descriptor;
  descrgetfunc get;
} reader;
static reader readers[NAMES];

PyObject *gk_bind_launch(PyObject *module, PyObject *args) {
  static const char *words[NAMES] = {"data",  "ptr",   "device_id", "dtype",  "_c_contiguous", "_direct",
                                     "_hold", "block", "sole",      "lender", "ptr",           "shared_mem"};
  for (int i = 0; i < NAMES; ++i)
    if (!(names[i] = PyUnicode_InternFromString(words[i]))) return NULL;
  zero = PyLong_FromLong(0);
  if (!PyArg_ParseTuple(args, "O!O!OO!", &PyDict_Type, &kinds, &PyDict_Type, &dtypes, &entered, &PyList_Type, &streams))
    return NULL;
  Py_INCREF(args);  // keeps them for good
  Py_RETURN_NONE;
}

// Only a field of an extension type is kept: nothing in an instance can hide one.
static void learn(PyObject *type, int name) {
  reader old = readers[name], found = {Py_NewRef(type), PyObject_GetAttr(type, names[name]), NULL};
  PyTypeObject *kind = found.descriptor ? Py_TYPE(found.descriptor) : NULL;
  if (kind == &PyGetSetDescr_Type) found.get = PyType_GetSlot(kind, Py_tp_descr_get);
  PyErr_Clear();
  readers[name] = found;
  Py_XDECREF(old.type);
  Py_XDECREF(old.descriptor);
}

// These three take NULL for an earlier failure, and `step` and `finish` consume their object.

static PyObject *attribute(PyObject *object, int name) {
  if (!object) return NULL;
  const reader *r = &readers[name];
  if (r->type != (PyObject *)Py_TYPE(object)) learn((PyObject *)Py_TYPE(object), name);
  return r->get ? r->get(r->descriptor, object, NULL) : PyObject_GetAttr(object, names[name]);
}

static PyObject *step(PyObject *object, int name) {
  PyObject *found = attribute(object, name);
  Py_XDECREF(object);
  return found;
}

static int finish(PyObject *object, int64_t *number) {
  int found = object && (PyLong_CheckExact(object) || PyBool_Check(object)) &&
              ((*number = PyLong_AsLong(object)) != -1 || !PyErr_Occurred());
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

// Hashing a dtype is slow, and a launch's arrays mostly have one.
static PyObject *code_of(PyObject *dtype) {
  static PyObject *last, *code;
  PyObject *found = dtype == last ? NULL : PyDict_GetItemWithError(dtypes, dtype);
  if (found) {
    PyObject *old = last;
    last = Py_NewRef(dtype), code = found;  // a small int, which lasts
    Py_XDECREF(old);
  }
  return dtype == last ? code : NULL;
}

static int read_cupy(PyObject *array, gk_value *value, int *device) {
  int64_t contiguous, address, here, code;
  if (!finish(attribute(array, CONTIGUOUS), &contiguous) || !contiguous) return 0;
  PyObject *dtype = attribute(array, DTYPE), *data = dtype ? attribute(array, DATA) : NULL;
  int found = finish(attribute(data, PTR), &address) && finish(attribute(data, DEVICE_ID), &here) &&
              finish(Py_XNewRef(code_of(dtype)), &code) && place(value, device, address, code, here);
  Py_XDECREF(dtype);
  Py_XDECREF(data);
  return found;
}

// Borrows from one of our objects' __slots__. Each name belongs to one class, so its offset is found once.
static PyObject *slot(PyObject *object, int name) {
  static Py_ssize_t offsets[NAMES];
  if (!object) return NULL;
  for (PyMemberDef *m = offsets[name] ? NULL : PyType_GetSlot(Py_TYPE(object), Py_tp_members); m && m->name; ++m)
    if (PyUnicode_CompareWithASCIIString(names[name], m->name) == 0) offsets[name] = m->offset;
  return offsets[name] ? *(PyObject **)((char *)object + offsets[name]) : NULL;
}

enum { OPERAND_ADDRESS, OPERAND_OWNER = 8 };

// Borrows the Operand of the tensor whose memory an Array shares, or returns NULL.
static PyObject *lender_of(PyObject *array) {
  PyObject *block = slot(slot(array, HOLD), BLOCK), *lender = block == Py_None ? NULL : slot(block, LENDER);
  return lender == Py_None ? NULL : lender;
}

// Whether the tensor is still in the Array's memory.
static int read_lender(PyObject *lender, gk_value *value) {
  gk_value whole;
  int device = GK_ANY_DEVICE;
  if (!gk_take_tensor(PyTuple_GetItem(lender, OPERAND_OWNER), &whole, &device)) return 0;
  value->read_only = whole.read_only;
  return whole.data == PyLong_AsVoidPtr(PyTuple_GetItem(lender, OPERAND_ADDRESS));
}

// Takes an Array that has only ever been on the default stream, which needs no bookkeeping.
static int read_own(PyObject *array, gk_value *value, int *device, int *lent) {
  PyObject *block = slot(slot(array, HOLD), BLOCK), *direct = slot(array, DIRECT);
  if (!block || block == Py_None || slot(block, SOLE) != zero || !direct || !PyBytes_CheckExact(direct)) return 0;
  int64_t facts[3];
  memcpy(facts, PyBytes_AsString(direct), sizeof facts);
  PyObject *lender = lender_of(array);
  *lent |= lender != NULL;
  return place(value, device, facts[0], facts[1], facts[2]) && (!lender || read_lender(lender, value));
}

static int read_number(PyObject *number, gk_value *value) {
  int found = number && gk_read_plain(number, value);
  Py_XDECREF(number);
  return found;
}

// NumPy's C interface fixes a scalar's value right after the object's head. These two are the ones that RawKernel
// needs.

static int read_int32(PyObject *scalar, gk_value *value) {
  value->kind = GK_INT, value->dtype = GK_INT64, value->number = *(int32_t *)(scalar + 1);
  return 1;
}

static int read_float32(PyObject *scalar, gk_value *value) {
  double number = *(float *)(scalar + 1);
  memcpy(&value->number, &number, sizeof number);
  value->kind = GK_FLOAT, value->dtype = GK_FLOAT64;
  return 1;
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

// An argument mostly has the type that the last one in its place had. `kinds` keeps its types alive.
static int kind_of(PyObject *arg, int place) {
  static struct {
    PyTypeObject *type;
    int kind;
  } last[GK_MAX_ARGS];
  if (last[place].type != Py_TYPE(arg)) {
    PyObject *kind = PyDict_GetItemWithError(kinds, (PyObject *)Py_TYPE(arg));
    if (!kind) return OTHER;
    last[place].type = Py_TYPE(arg), last[place].kind = PyLong_AsLong(kind);
  }
  return last[place].kind;
}

static PyObject *cupy_stream(int device) {
  PyObject *number = PyLong_FromLong(device);
  PyObject *stream = number ? PyObject_CallFunctionObjArgs(PyList_GetItem(streams, 0), number, NULL) : NULL;
  Py_XDECREF(number);
  return stream;
}

// Reads the arguments and their streams. `tensors` gets a bit for each torch tensor.
static int read_arguments(gk_call *call, PyObject *args, uint64_t *tensors) {
  uint64_t cupys = 0, owns = 0;
  int lent = 0;  // an Array has a tensor's memory, so torch must not be recording
  call->device = GK_ANY_DEVICE;
  for (int i = 0; i < call->args; ++i) {
    PyObject *arg = PyTuple_GetItem(args, i);
    gk_value *value = &call->values[i];
    int kind = kind_of(arg, i);
    if (kind == OTHER && gk_read_plain(arg, value)) {
      if (value->kind == GK_TEXT) return 0;
      continue;
    }
    int found;
    switch (kind) {
      case CUPY_ARRAY: found = read_cupy(arg, value, &call->device), cupys |= 1ull << i; break;
      case OWN_ARRAY: found = read_own(arg, value, &call->device, &lent), owns |= 1ull << i; break;
      case INTEGER: found = read_number(PyNumber_Index(arg), value); break;
      case REAL: found = read_number(PyNumber_Float(arg), value); break;
      case NUMPY_INT32: found = read_int32(arg, value); break;
      case NUMPY_FLOAT32: found = read_float32(arg, value); break;
      default: found = gk_take_tensor(arg, value, &call->device), *tensors |= 1ull << i;
    }
    if (!found) return 0;
  }
  uintptr_t of_torch = 0;
  int64_t of_cupy = 0;
  if (call->device < 0 || (owns && !outside_streams()) ||
      ((*tensors || lent) && !gk_torch_stream(*tensors ? call->device : GK_CPU, &of_torch)) ||
      (cupys && !finish(step(cupy_stream(call->device), STREAM_PTR), &of_cupy)))
    return 0;
  call->stream = 0;
  for (int i = call->args - 1; i >= 0; --i) {  // the first array with a current stream leads
    if (*tensors >> i & 1) call->stream = call->values[i].stream = of_torch;
    if (cupys >> i & 1) call->stream = call->values[i].stream = of_cupy;
  }
  return 1;
}

// Reads (grid, block, args, shared_mem=0), and returns args. NULL means that the launch needs the slow path.
static PyObject *read_launch(gk_call *call, PyObject *given, PyObject *keywords, uint64_t *tensors) {
  Py_ssize_t count = PyTuple_Size(given), named = keywords ? PyDict_Size(keywords) : 0;
  if (count < 3 || count + named > 4) return NULL;
  PyObject *args = PyTuple_GetItem(given, 2);
  PyObject *shared = named        ? PyDict_GetItem(keywords, names[SHARED_MEM])
                     : count == 4 ? PyTuple_GetItem(given, 3)
                                  : NULL;
  call->shared = 0;
  if (!PyTuple_CheckExact(args) || PyTuple_Size(args) > GK_MAX_ARGS) return NULL;
  call->args = PyTuple_Size(args);
  int found = read_sizes(PyTuple_GetItem(given, 0), call->grid) && read_sizes(PyTuple_GetItem(given, 1), call->block) &&
              (count + named == 3 || finish(Py_XNewRef(shared), &call->shared)) && read_arguments(call, args, tensors);
  return found ? args : NULL;
}

static int any_read_only(const gk_call *call) {
  for (int i = 0; i < call->args; ++i)
    if (call->values[i].kind == GK_ARRAY && call->values[i].read_only) return 1;
  return 0;
}

enum { NAME, NUMBERS, SLOW_PATH };

static PyObject *launch(PyObject *kernel, PyObject *given, PyObject *keywords) {
  gk_call call;
  uint64_t tensors = 0;
  PyObject *args = read_launch(&call, given, keywords, &tensors), *device = args ? PyLong_FromLong(call.device) : NULL;
  int fast = device && gk_read_text(PyTuple_GetItem(kernel, NAME), &call.name) == 0 &&
             finish(Py_XNewRef(PyDict_GetItemWithError(PyTuple_GetItem(kernel, NUMBERS), device)), &call.kernel);
  Py_XDECREF(device);
  if (!fast) {
    PyErr_Clear();
    return PyObject_Call(PyTuple_GetItem(kernel, SLOW_PATH), given, keywords);
  }
  int status = gk_cross(gkLaunch, &call);
  if (status == GK_FAILED && any_read_only(&call)) {  // the slow path says why a tensor is
    free((char *)call.reply);
    return PyObject_Call(PyTuple_GetItem(kernel, SLOW_PATH), given, keywords);
  }
  if (status != GK_INTEGER) return status == GK_FAILED ? gk_raise(&call) : NULL;
  for (int i = 0; i < call.args; ++i) {
    if (!(call.answer >> i & 1)) continue;
    PyObject *arg = PyTuple_GetItem(args, i), *lender = kind_of(arg, i) == OWN_ARRAY ? lender_of(arg) : NULL;
    if (lender && gk_mark_written(PyTuple_GetItem(lender, OPERAND_OWNER)) < 0) return NULL;
    if (tensors >> i & 1 && gk_mark_written(arg) < 0) return NULL;
  }
  Py_RETURN_NONE;
}

// launcher(name, numbers, slow_path) returns a Kernel's __call__. `numbers` has the kernel's number on each GPU that it
// is loaded on, and `slow_path` takes the launches that are not read here.
PyObject *gk_launcher(PyObject *module, PyObject *kernel) {
  static PyMethodDef method = {"launch", (PyCFunction)(void (*)(void))launch, METH_VARARGS | METH_KEYWORDS};
  PyObject *unused;
  if (!kinds) return PyErr_Format(PyExc_RuntimeError, "bind_launch has not been called");
  return PyArg_ParseTuple(kernel, "UO!O", &unused, &PyDict_Type, &unused, &unused) ? PyCFunction_New(&method, kernel)
                                                                                   : NULL;
}

// launch_operands(name, number, stream, grid, block, values, shared_mem, request=None), with three sizes each for grid
// and block. The simulator's launches all come this way. They take a user.Request in JSON, and return the findings.
PyObject *gk_launch_operands(PyObject *module, PyObject *args) {
  gk_call call;
  PyObject *name, *values, *request = Py_None;
  unsigned long long stream;
  if (!PyArg_ParseTuple(args, "ULK(LLL)(LLL)O!L|U", &name, &call.kernel, &stream, call.grid, call.grid + 1,
                        call.grid + 2, call.block, call.block + 1, call.block + 2, &PyTuple_Type, &values, &call.shared,
                        &request) ||
      gk_read_text(name, &call.name) < 0 || gk_read_text(request, &call.variant) < 0 ||
      (call.args = gk_read_values(values, 0, call.values, GK_MAX_ARGS)) < 0)
    return NULL;
  call.stream = stream;
  int status = gk_cross(gkLaunch, &call);
  return gk_answer(&call, status, 1);
}
