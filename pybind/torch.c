// The fast path: calls whose arrays are all plain torch tensors on one device run no Python, but for what a gradient
// keeps.
//
// It never words a refusal of a tensor. Whatever is unusual goes to the slow path, which accepts it or
// says why not.
#include <stdlib.h>
#include <string.h>

#include "binding.h"

// Set by gk_bind_torch.
static struct {
  const dl_exchange *exchange;
  PyObject *tensor, *parameter;         // the two types that are taken
  PyObject *dtypes;                     // by GK_ number
  PyObject *empty;                      // ((shape, strides, dtype), device)
  PyObject *empty_here;                 // (shape, strides, dtype) on the current GPU, sooner; or None
  PyObject *current_gpu;                // (); None if there is only one
  void *const *(*tracing_state)(void);  // or NULL
  _Bool (*inference_mode)(void);        // or NULL
  PyObject *increment_version, *grad_enabled, *is_tracing, *autocast_enabled;
  PyObject *forward_ad, *level_key;  // a module's dict, and the key of its level, which is -1 when unused
  PyObject *modes, *mode_key;        // likewise, of a flag that is False unless some thread is in a dispatch mode
  const PyGetSetDef *requires_grad;
  PyCFunction is_neg, is_conj;
  Py_ssize_t impl_word, keys_word;  // where a tensor's dispatch keys are, if lazy_keys is not zero
  unsigned long long lazy_keys;
  Py_ssize_t counter_word, version_half;  // where its version is, if counter_word is not zero
} torch;

// Finding the C functions behind these attributes once saves a lookup and a bound method per tensor.
static void find_accessors(PyTypeObject *base) {
  for (PyGetSetDef *g = PyType_GetSlot(base, Py_tp_getset); g && g->name; ++g)
    if (!strcmp(g->name, "requires_grad")) torch.requires_grad = g;
  for (PyMethodDef *m = PyType_GetSlot(base, Py_tp_methods); m && m->ml_name; ++m) {
    if (!strcmp(m->ml_name, "is_neg") && m->ml_flags == METH_NOARGS) torch.is_neg = m->ml_meth;
    if (!strcmp(m->ml_name, "is_conj") && m->ml_flags == METH_NOARGS) torch.is_conj = m->ml_meth;
  }
}

// Returns whether this torch has what the fast path needs.
PyObject *gk_bind_torch(PyObject *module, PyObject *args) {
  PyObject *capsule, *base;
  unsigned long long tracing_state, inference_mode;
  torch.exchange = NULL;
  if (!PyArg_ParseTuple(args, "OO!OOO!OOOOOOOO!UO!U(nnKnn)KK", &capsule, &PyType_Type, &base, &torch.tensor,
                        &torch.parameter, &PyTuple_Type, &torch.dtypes, &torch.empty, &torch.empty_here,
                        &torch.current_gpu, &torch.increment_version, &torch.grad_enabled, &torch.is_tracing,
                        &torch.autocast_enabled, &PyDict_Type, &torch.forward_ad, &torch.level_key, &PyDict_Type,
                        &torch.modes, &torch.mode_key, &torch.impl_word, &torch.keys_word, &torch.lazy_keys,
                        &torch.counter_word, &torch.version_half, &tracing_state, &inference_mode))
    return NULL;
  Py_INCREF(args);  // keeps them for good
  torch.tracing_state = (void *const *(*)(void))tracing_state;
  torch.inference_mode = (_Bool (*)(void))inference_mode;
  find_accessors((PyTypeObject *)base);
  if (PyCapsule_IsValid(capsule, "dlpack_exchange_api") && torch.requires_grad && torch.is_neg && torch.is_conj) {
    const dl_exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (table->version.major == 1 && table->describe) torch.exchange = table;
  }
  return PyBool_FromLong(torch.exchange != NULL);
}

// Consumes an answer. An error is not False.
static int is_false(PyObject *answer) {
  Py_XDECREF(answer);
  return answer == Py_False;
}

int gk_autocast_is_off(void) {
  int off = torch.exchange && is_false(PyObject_CallNoArgs(torch.autocast_enabled));
  if (!off) PyErr_Clear();
  return off;
}

// Whether torch may be recording calls in a way that would miss ours.
static int recording(void) {
  PyObject *level = PyDict_GetItemWithError(torch.forward_ad, torch.level_key);
  return !level || PyLong_AsLong(level) >= 0 || PyDict_GetItemWithError(torch.modes, torch.mode_key) != Py_False ||
         (torch.tracing_state ? *torch.tracing_state() != NULL : !is_false(PyObject_CallNoArgs(torch.is_tracing)));
}

int gk_torch_stream(int device, uintptr_t *stream) {
  *stream = 0;
  return !recording() && (device == GK_CPU || torch.exchange->current_stream(DL_CUDA, device, (void **)stream) == 0);
}

// A view of a storage that has been freed has its offset for an address. The slow path tells it from real memory.
#define LOW_ADDRESSES (1ull << 32)

static int describe(PyObject *object, gk_value *value, int *device) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  dl_tensor tensor;
  if ((type != torch.tensor && type != torch.parameter) || torch.exchange->describe(object, &tensor) != 0 ||
      (tensor.device_type != DL_CUDA && tensor.device_type != DL_CPU) || (uintptr_t)tensor.data < LOW_ADDRESSES ||
      !gk_read_dlpack(&tensor, value))
    return 0;
  int here = tensor.device_type == DL_CPU ? GK_CPU : tensor.device_id;
  if (*device == GK_ANY_DEVICE) *device = here;
  return here == *device;
}

static int is_resolved(PyObject *tensor) {
  if (!torch.lazy_keys) return is_false(torch.is_neg(tensor, NULL)) && is_false(torch.is_conj(tensor, NULL));
  return !(((const uint64_t **)tensor)[torch.impl_word][torch.keys_word] & torch.lazy_keys);
}

static uint32_t *counter_of(PyObject *tensor) { return ((uint32_t ***)tensor)[torch.impl_word][torch.counter_word]; }

// An inference tensor has no version counter, so it may be written only in inference mode.
static int is_writable(PyObject *tensor) {
  if (torch.counter_word && counter_of(tensor)) return 1;
  if (torch.inference_mode && torch.inference_mode()) return 1;
  PyObject *version = torch.counter_word ? NULL : PyObject_GetAttrString(tensor, "_version");
  PyErr_Clear();
  Py_XDECREF(version);
  return version != NULL;
}

// The exchange table describes memory alone, and knows nothing of autograd, or of lazy negation and conjugation.
static int take(PyObject *object, gk_value *value, int *device, int *requires_grad) {
  if (!torch.exchange || !describe(object, value, device)) return 0;
  value->read_only = !is_writable(object);
  if (!is_resolved(object)) return 0;
  if (*requires_grad || is_false(torch.requires_grad->get(object, torch.requires_grad->closure))) return 1;
  *requires_grad = 1;
  return !PyErr_Occurred();
}

static int is_grad_off(void) { return is_false(PyObject_CallNoArgs(torch.grad_enabled)); }

int gk_take_tensor(PyObject *object, gk_value *value, int *device) {
  int requires_grad = 0;
  return take(object, value, device, &requires_grad) && (!requires_grad || is_grad_off());
}

static int is_current(int device) {
  if (device == GK_CPU || torch.empty_here == Py_None) return 0;
  if (torch.current_gpu == Py_None) return 1;
  PyObject *current = PyObject_CallNoArgs(torch.current_gpu);
  int same = current && PyLong_AsLong(current) == device;
  Py_XDECREF(current);
  PyErr_Clear();
  return same;
}

// Returns (shape, strides, dtype) as torch takes them.
static PyObject *layout_of(const gk_value *value) {
  return Py_BuildValue("NNO", gk_tuple(value->shape, value->rank, 1),
                       gk_tuple(value->strides, value->rank, gk_itemsize[value->dtype]),
                       PyTuple_GetItem(torch.dtypes, value->dtype));
}

// Allocates a layout, and describes the new tensor in `value`. NULL with no exception means that it is not a plain
// tensor with memory, as when it is empty.
static PyObject *allocate(gk_call *call, PyObject *layout, gk_value *value) {
  PyObject *tensor = is_current(call->device) ? PyObject_Call(torch.empty_here, layout, NULL)
                                              : PyObject_CallFunction(torch.empty, "Oi", layout, call->device);
  if (tensor && !describe(tensor, value, &call->device)) {
    PyErr_Clear();
    Py_CLEAR(tensor);
  }
  value->stream = call->stream;
  return tensor;
}

// Returns a tuple of the results' layouts, or else NULL and the status.
static PyObject *find_layouts(gk_call *call, PyObject *name, int *status) {
  gk_shapes shapes;
  int memorable = gk_read_shapes(call, &shapes);
  PyObject *layouts = memorable ? gk_recall_layouts(name, &shapes) : NULL;
  if (layouts || (*status = gk_cross(gkExecute, call)) != GK_NEEDS_RESULTS) return layouts;
  layouts = PyTuple_New(call->answer);
  for (int i = 0; layouts && i < call->answer; ++i) {
    PyObject *layout = layout_of(&call->values[call->args + i]);
    if (!layout || PyTuple_SetItem(layouts, i, layout) < 0) Py_CLEAR(layouts);
  }
  if (layouts && memorable) gk_remember_layouts(name, &shapes, layouts);
  return layouts;
}

// Allocates the results, which it counts in `outs`, and asks Go to run the call.
static int run_for_results(gk_call *call, PyObject *name, PyObject **results) {
  int status = -1;
  PyObject *layouts = find_layouts(call, name, &status);
  if (!layouts) return status;
  int count = PyTuple_Size(layouts), i = 0;
  while (i < count && (results[i] = allocate(call, PyTuple_GetItem(layouts, i), &call->values[call->args + i]))) ++i;
  Py_DECREF(layouts);
  call->outs = i;
  return i == count ? gk_cross(gkExecute, call) : -1;
}

// Borrows the tensors of `out`, which is one or a tuple of several.
static int read_outputs(gk_call *call, PyObject *out, PyObject **outs) {
  int several = PyTuple_CheckExact(out);
  Py_ssize_t count = several ? PyTuple_Size(out) : 1;
  if ((several && count < 2) || count > GK_MAX_ARGS - call->args) return 0;
  for (call->outs = 0; call->outs < count; ++call->outs) {
    gk_value *value = &call->values[call->args + call->outs];
    outs[call->outs] = several ? PyTuple_GetItem(out, call->outs) : out;
    if (!gk_take_tensor(outs[call->outs], value, &call->device) || value->read_only) return 0;
  }
  return 1;
}

static int read_call(gk_call *call, PyObject *name, PyObject *out, PyObject *variant, PyObject *const *args,
                     PyObject **outs, int *requires_grad) {
  call->device = GK_ANY_DEVICE, call->outs = GK_UNALLOCATED, call->row_major = 0, call->scratch = NULL;
  call->mutated = 0;
  for (int i = 0; i < call->args; ++i)
    if (!gk_read_plain(args[i], &call->values[i]) && !take(args[i], &call->values[i], &call->device, requires_grad))
      return 0;
  if (call->device == GK_ANY_DEVICE || (out != Py_None && !read_outputs(call, out, outs)) ||
      gk_read_text(name, &call->name) < 0 || gk_read_text(variant, &call->variant) < 0 ||
      (variant != Py_None && !call->variant.size) || !gk_torch_stream(call->device, &call->stream))
    return 0;
  call->on_host = call->device == GK_CPU;
  for (int i = 0; i < call->args + (out == Py_None ? 0 : call->outs); ++i) call->values[i].stream = call->stream;
  return 1;
}

int gk_mark_written(PyObject *tensor) {
  if (torch.counter_word) {
    uint32_t *counter = counter_of(tensor);
    if (counter) __atomic_fetch_add(counter + torch.version_half, 1, __ATOMIC_RELAXED);
    return 0;
  }
  PyObject *all = PyTuple_Pack(1, tensor);
  PyObject *answer = all ? PyObject_CallFunctionObjArgs(torch.increment_version, all, NULL) : NULL;
  Py_XDECREF(all);
  Py_XDECREF(answer);
  return answer ? 0 : -1;
}

// Marks the mutated arguments, and so many outputs.
static inline int mark_all(const gk_call *call, PyObject *const *args, PyObject **outs, int count) {
  for (int i = 0; i < count; ++i)
    if (gk_mark_written(outs[i]) < 0) return -1;
  for (uint64_t rest = call->mutated; rest; rest &= rest - 1) {
    int i = __builtin_ctzll(rest);
    if (call->values[i].kind == GK_ARRAY && gk_mark_written(args[i]) < 0) return -1;
  }
  return 0;
}

// An interrupted call may have written some of them. The exception stays as it is.
static void mark_interrupted(const gk_call *call, PyObject *const *args, PyObject **outs, int count) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  mark_all(call, args, outs, count);
  PyErr_Restore(type, value, traceback);
}

// Returns None, the one result, or a tuple.
static PyObject *gathered(PyObject **results, int count) {
  if (count < 2) return Py_NewRef(count ? results[0] : Py_None);
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) PyTuple_SetItem(tuple, i, Py_NewRef(results[i]));
  return tuple;
}

// The slow path opens GPUs, and says why a tensor cannot be written or a tuple does not fit.
static int is_for_slow_path(const gk_call *call, PyObject *out) {
  if (call->answer == GK_NO_DEVICE || (call->answer == GK_BAD_VALUE && PyTuple_CheckExact(out))) return 1;
  for (uint64_t rest = call->mutated; rest; rest &= rest - 1) {
    const gk_value *value = &call->values[__builtin_ctzll(rest)];
    if (value->kind == GK_ARRAY && value->read_only) return 1;
  }
  return 0;
}

PyObject *gk_call_torch(PyObject *name, PyObject *out, PyObject *variant, PyObject *const *args, int count) {
  gk_call call;
  PyObject *outs[GK_MAX_ARGS], *scratch = NULL, *answer = NULL, *recorder = NULL;
  int requires_grad = 0;
  call.args = count;
  if (!torch.exchange || !read_call(&call, name, out, variant, args, outs, &requires_grad)) return PyErr_Clear(), NULL;
  if (requires_grad && !is_grad_off() && (PyErr_Occurred() || out != Py_None || !(recorder = gk_find_recorder(name))))
    return PyErr_Clear(), NULL;

  int given = out == Py_None ? 0 : call.outs;
  int status = given ? gk_cross(gkExecute, &call) : run_for_results(&call, name, outs);
  if (status == GK_NEEDS_SCRATCH) {
    gk_value bytes = {.dtype = GK_UINT8, .rank = 1, .shape = {call.answer}, .strides = {1}};
    PyObject *layout = layout_of(&bytes);
    scratch = layout ? allocate(&call, layout, &bytes) : NULL;
    Py_XDECREF(layout);
    call.scratch = bytes.data;
    status = scratch ? gk_cross(gkExecute, &call) : -1;
  }

  if (status == GK_DONE) {
    if (mark_all(&call, args, outs, given) == 0) answer = given ? Py_NewRef(out) : gathered(outs, call.outs);
  } else if (status == GK_FAILED) {
    if (is_for_slow_path(&call, out)) free((char *)call.reply);
    else gk_raise(&call);
  } else if (PyErr_Occurred()) {
    mark_interrupted(&call, args, outs, given);
  }
  for (int i = given; i < call.outs; ++i) Py_DECREF(outs[i]);
  Py_XDECREF(scratch);
  if (!recorder) return answer;
  PyObject *recorded = answer ? gk_record(recorder, answer, args, count) : NULL;
  Py_XDECREF(answer);
  Py_DECREF(recorder);
  return recorded;
}
