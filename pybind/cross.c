// Crossing into Go, and making Python objects of its answers.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "binding.h"
#include "process.h"

static PyObject *errors;  // the exception for each fault.Kind
static PyObject *loads;   // json.loads
int gk_forked;

// A child inherits the Go runtime's memory but none of its threads, and would hang in it.
static void note_fork(void) { gk_forked = 1; }

int gk_watch_forks(void) { return pthread_atfork(NULL, NULL, note_fork) == 0 ? 0 : (PyErr_NoMemory(), -1); }

int gk_bind_answers(PyObject *args) {
  if (!PyArg_ParseTuple(args, "OO!", &loads, &PyTuple_Type, &errors)) return -1;
  Py_INCREF(args);  // keeps them for good
  return 0;
}

static int cross_once(int (*export)(gk_call *), gk_call *call) {
  if (gk_forked || !errors) {
    PyErr_SetString(PyExc_RuntimeError, "this copy of gokern's library belongs to the process that was forked");
    return -1;
  }
  PyThreadState *thread = PyEval_SaveThread();
  call->left = 0;
  int status = gk_enter_go(export, call), failure = call->left ? gk_run_launch(&call->launch) : 0;
  if (failure) call->answer = failure, status = gkLaunchFailed(call);
  PyEval_RestoreThread(thread);
  return status;
}

// A long call comes out of Go at intervals, so that Python's signal handlers can run. One that raises ends the call.
int gk_cross(int (*export)(gk_call *), gk_call *call) {
  call->interrupted = 0;
  int status = cross_once(export, call);
  while (status == GK_RUNNING) {
    call->interrupted = call->interrupted || PyErr_CheckSignals() < 0;
    status = cross_once(gkResume, call);
  }
  return call->interrupted ? -1 : status;
}

static PyObject *take_reply(gk_call *call) {
  char *reply = (char *)call->reply;
  PyObject *text = PyUnicode_DecodeUTF8(reply, strlen(reply), "replace");
  free(reply);
  return text;
}

// Operations put their name before the message. Services have no name that a user would know.
static PyObject *raise_named(gk_call *call, int named) {
  PyObject *message = take_reply(call), *type = PyTuple_GetItem(errors, call->answer);
  if (message && type && named) PyErr_Format(type, "%s: %U", call->name.data, message);
  else if (message && type) PyErr_SetObject(type, message);
  Py_XDECREF(message);
  return NULL;
}

PyObject *gk_raise(gk_call *call) { return raise_named(call, 1); }

static PyObject *wanted_results(gk_call *call) {
  PyObject *list = PyList_New(call->answer);
  for (int i = 0; list && i < call->answer; ++i) {
    gk_value *v = &call->values[call->args + i];
    PyObject *item = Py_BuildValue("iNN", v->dtype, gk_tuple(v->shape, v->rank, 1), gk_tuple(v->strides, v->rank, 1));
    if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
  }
  return list;
}

PyObject *gk_answer(gk_call *call, int status, int named) {
  switch (status) {
    case GK_DONE: Py_RETURN_NONE;
    case GK_FAILED: return raise_named(call, named);
    case GK_NEEDS_RESULTS: return wanted_results(call);
    case GK_NEEDS_SCRATCH:
    case GK_INTEGER: return PyLong_FromLongLong(call->answer);
    case GK_JSON: return PyObject_CallFunction(loads, "N", take_reply(call));
    default: return NULL;
  }
}
