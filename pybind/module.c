// The entry points of gokern._core.
//
//   call(name, out, device, variant, *args)   an operation, by the fast path of torch.c or else by the slow path
//   call_with_autocast(...)                   the same, as the public functions make it
//   execute(name, args, outs, variant, device, on_host, row_major, stream, scratch)
//                                             None when done, or the scratch's size. With outs=None, the results'
//                                             layouts.
//   explain(..., compile)                     the plan, given the same
//   launcher, launch_operands                 a user's kernel: see launch.c
//   slot_reader, tuning_key                   see user_calls.c
//   bind_recorder, forward                    calls that need a gradient: see autograd.c
//   ask(service, *args)                       one of gokern/services.go
//   acquire, keep                             those that make or take a reference: see resources.c
//   pop(variable, *ignored)                   drops the last item of a ContextVar's tuple: a Stream's __exit__
//   bind(loads, errors)                       before any of those
//   bind_calls(slow_path, cast_and_call, names)  before the first two. The operations of those names take part in
//   autocast.
#include "binding.h"
#include "process.h"

static PyObject *slow_path, *cast_and_call, *autocast_names;

static PyObject *submit(int (*export)(gk_call *), PyObject *args) {
  gk_call call;
  PyObject *name, *values, *outs, *variant;
  unsigned long long stream, scratch;
  call.compile = 0, call.outs = GK_UNALLOCATED;
  if (!PyArg_ParseTuple(args, "UO!OOippKK|p", &name, &PyTuple_Type, &values, &outs, &variant, &call.device,
                        &call.on_host, &call.row_major, &stream, &scratch, &call.compile) ||
      gk_read_text(name, &call.name) < 0 || gk_read_text(variant, &call.variant) < 0 ||
      (call.args = gk_read_values(values, 0, call.values, GK_MAX_ARGS)) < 0 ||
      (outs != Py_None && (call.outs = gk_read_values(outs, 0, call.values + call.args, GK_MAX_ARGS - call.args)) < 0))
    return NULL;
  call.stream = stream, call.scratch = (void *)scratch;
  return gk_answer(&call, gk_cross(export, &call), 1);
}

static PyObject *execute(PyObject *module, PyObject *args) { return submit(gkExecute, args); }
static PyObject *explain(PyObject *module, PyObject *args) { return submit(gkExplain, args); }

static PyObject *ask(PyObject *module, PyObject *args) {
  gk_call call;
  return gk_read_service(args, 0, &call) < 0 ? NULL : gk_answer(&call, gk_cross(gkAsk, &call), 0);
}

enum { NAME, OUT, DEVICE, VARIANT, FIRST };

static PyObject *pass_on(PyObject *function, PyObject *const *args, Py_ssize_t count) {
  PyObject *all = PyTuple_New(count);
  if (!all) return NULL;
  for (int i = 0; i < count; ++i) PyTuple_SetItem(all, i, Py_NewRef(args[i]));
  PyObject *result = PyObject_CallObject(function, all);
  Py_DECREF(all);
  return result;
}

static PyObject *call(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count < FIRST || count > FIRST + GK_MAX_ARGS || !slow_path)
    return PyErr_Format(PyExc_TypeError, "call needs a name, out, device, variant and the arguments");
  if (args[DEVICE] == Py_None && !gk_forked) {
    PyObject *result = gk_call_torch(args[NAME], args[OUT], args[VARIANT], args + FIRST, count - FIRST);
    if (result || PyErr_Occurred()) return result;
  }
  return pass_on(slow_path, args, count);
}

// As in torch, a call with `out` casts nothing.
static PyObject *call_with_autocast(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  int casts = count >= FIRST && slow_path && args[OUT] == Py_None ? PySet_Contains(autocast_names, args[NAME]) : 0;
  if (casts < 0) return NULL;
  return casts && !gk_autocast_is_off() ? pass_on(cast_and_call, args, count) : call(module, args, count);
}

static PyObject *bind_calls(PyObject *module, PyObject *args) {
  if (!PyArg_ParseTuple(args, "OOO!", &slow_path, &cast_and_call, &PyFrozenSet_Type, &autocast_names)) return NULL;
  Py_INCREF(args);  // keeps them for good
  Py_RETURN_NONE;
}

static PyObject *pop(PyObject *module, PyObject *args) {
  PyObject *variable = PyTuple_GetItem(args, 0), *all = variable ? PyObject_CallMethod(variable, "get", NULL) : NULL;
  PyObject *token = all ? PyObject_CallMethod(variable, "set", "(N)", PySequence_GetSlice(all, 0, -1)) : NULL;
  Py_XDECREF(all);
  Py_XDECREF(token);
  return token ? Py_NewRef(Py_None) : NULL;
}

static PyObject *bind(PyObject *module, PyObject *args) {
  if (gk_bind_answers(args) < 0 || gk_bind_resources() < 0) return NULL;
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL},
                                {"call_with_autocast", (PyCFunction)(void (*)(void))call_with_autocast, METH_FASTCALL},
                                {"bind_calls", bind_calls, METH_VARARGS},
                                {"execute", execute, METH_VARARGS},
                                {"explain", explain, METH_VARARGS},
                                {"ask", ask, METH_VARARGS},
                                {"acquire", gk_acquire, METH_VARARGS},
                                {"keep", gk_keep, METH_VARARGS},
                                {"pop", pop, METH_VARARGS},
                                {"bind", bind, METH_VARARGS},
                                {"bind_torch", gk_bind_torch, METH_VARARGS},
                                {"bind_recorder", gk_bind_recorder, METH_VARARGS},
                                {"forward", (PyCFunction)(void (*)(void))gk_forward, METH_FASTCALL},
                                {"bind_launch", gk_bind_launch, METH_VARARGS},
                                {"launcher", gk_launcher, METH_VARARGS},
                                {"launch_operands", gk_launch_operands, METH_VARARGS},
                                {"slot_reader", gk_slot_reader, METH_NOARGS},
                                {"tuning_key", (PyCFunction)(void (*)(void))gk_tuning_key, METH_FASTCALL},
                                {"import_dlpack", gk_import_dlpack, METH_O},
                                {"export_dlpack", gk_export_dlpack, METH_VARARGS},
                                {NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gokern._core", NULL, 0, methods};

PyMODINIT_FUNC PyInit__core(void) {
  gk_restore_process();
  return gk_watch_forks() < 0 ? NULL : PyModuleDef_Init(&definition);
}
