// Gives the results of a call on the fast path their place in autograd's graph. See torch/_autograd.py.
#include "binding.h"

enum { APPLY, KEEP, CONSTANT, TENSOR_TYPE, IS_TRANSFORMED, FIELDS };  // of a recorder

static PyObject *recorders;  // by operation
static PyObject *needs_input_grad, *to_save, *others, *materialize_grads, *non_differentiable;

PyObject *gk_bind_recorder(PyObject *module, PyObject *args) {
  PyObject *name, *recorder;
  if (!PyArg_ParseTuple(args, "UO!", &name, &PyTuple_Type, &recorder)) return NULL;
  if (PyTuple_Size(recorder) != FIELDS) return PyErr_Format(PyExc_TypeError, "a recorder has %d fields", FIELDS);
  if (!recorders &&
      !((needs_input_grad = PyUnicode_InternFromString("needs_input_grad")) &&
        (to_save = PyUnicode_InternFromString("to_save")) && (others = PyUnicode_InternFromString("others")) &&
        (materialize_grads = PyUnicode_InternFromString("materialize_grads")) &&
        (non_differentiable = PyUnicode_InternFromString("non_differentiable")) && (recorders = PyDict_New())))
    return NULL;
  return PyDict_SetItem(recorders, name, recorder) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *gk_find_recorder(PyObject *name) {
  PyObject *recorder = recorders ? PyDict_GetItemWithError(recorders, name) : NULL;
  PyObject *transformed = recorder ? PyObject_CallNoArgs(PyTuple_GetItem(recorder, IS_TRANSFORMED)) : NULL;
  Py_XDECREF(transformed);
  return transformed == Py_False ? Py_NewRef(recorder) : NULL;
}

// What gk_record has for gk_forward. As one more argument of `apply`, it would cost a twentieth of the call.
typedef struct {
  PyObject *recorder, *result;
} made_call;
static _Thread_local const made_call *made;

PyObject *gk_record(PyObject *recorder, PyObject *result, PyObject *const *args, int count) {
  PyObject *inputs = PyTuple_New(count);
  if (!inputs) return NULL;
  for (int i = 0; i < count; ++i) PyTuple_SetItem(inputs, i, Py_NewRef(args[i]));
  const made_call call = {recorder, result}, *outer = made;  // a finaliser or a hook may make a call within this one
  made = &call;
  PyObject *recorded = PyObject_Call(PyTuple_GetItem(recorder, APPLY), inputs, NULL);
  made = outer;
  Py_DECREF(inputs);
  return recorded;
}

// Consumes the value, which may be NULL.
static int set(PyObject *ctx, PyObject *name, PyObject *value) {
  int status = value ? PyObject_SetAttr(ctx, name, value) : -1;
  Py_XDECREF(value);
  return status;
}

// Returns the tensors among the values, or else the rest, with None in the other places.
static PyObject *only(PyObject *values, PyObject *tensor_type, int tensors) {
  Py_ssize_t count = PyTuple_Size(values);
  PyObject *chosen = count < 0 ? NULL : PyTuple_New(count);
  for (Py_ssize_t i = 0; chosen && i < count; ++i) {
    PyObject *value = PyTuple_GetItem(values, i);
    int is_tensor = PyObject_TypeCheck(value, (PyTypeObject *)tensor_type);
    PyTuple_SetItem(chosen, i, Py_NewRef(is_tensor == tensors ? value : Py_None));
  }
  return chosen;
}

static int save(PyObject *ctx, PyObject *recorder, PyObject *needs, PyObject *result, PyObject *const *args,
                int count) {
  PyObject *given = PyTuple_New(2 + count), *type = PyTuple_GetItem(recorder, TENSOR_TYPE);
  if (!given) return -1;
  for (int i = -2; i < count; ++i)
    PyTuple_SetItem(given, 2 + i, Py_NewRef(i == -2 ? needs : i == -1 ? result : args[i]));
  PyObject *kept = PyObject_Call(PyTuple_GetItem(recorder, KEEP), given, NULL);
  Py_DECREF(given);
  if (!kept) return -1;
  int failed =
      PyTuple_Size(kept) && (set(ctx, to_save, only(kept, type, 1)) < 0 || set(ctx, others, only(kept, type, 0)) < 0);
  Py_DECREF(kept);
  return failed ? -1 : 0;
}

PyObject *gk_forward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!made || count < 1) return PyErr_Format(PyExc_TypeError, "forward is only for the call that is being recorded");
  PyObject *ctx = args[0], *result = made->result, *recorder = made->recorder;
  PyObject *constant = PyTuple_GetItem(recorder, CONSTANT);
  int keeps = PyTuple_GetItem(recorder, KEEP) != Py_None;
  PyObject *needs = keeps || constant != Py_None ? PyObject_GetAttr(ctx, needs_input_grad) : Py_NewRef(Py_None);
  int failed = !needs || (keeps && save(ctx, recorder, needs, result, args + 1, count - 1) < 0) ||
               PyObject_SetAttr(ctx, materialize_grads, Py_False) < 0 ||
               (constant != Py_None &&
                set(ctx, non_differentiable, PyObject_CallFunctionObjArgs(constant, needs, result, NULL)) < 0);
  Py_XDECREF(needs);
  return failed ? NULL : Py_NewRef(result);
}
