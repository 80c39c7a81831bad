// What a Kernel's call and an autotuned function's call would spend too long on in Python.
#include "binding.h"

typedef struct {
  PyObject_HEAD
  PyObject *inner;
  descrgetfunc get;
} forwarder;

static PyObject *new_forwarder(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  PyObject *inner;
  if (!PyArg_ParseTuple(args, "O!", &PyMemberDescr_Type, &inner)) return NULL;
  forwarder *self = (forwarder *)PyType_GenericAlloc(type, 0);
  if (self) self->inner = Py_NewRef(inner), self->get = PyType_GetSlot(Py_TYPE(inner), Py_tp_descr_get);
  return (PyObject *)self;
}

static PyObject *forward(PyObject *self, PyObject *object, PyObject *type) {
  return ((forwarder *)self)->get(((forwarder *)self)->inner, object, type);
}

// slot_reader() returns a class whose instances read one of a class's __slots__ as its own descriptor does, which they
// are given and keep for good. Unlike that descriptor's class, it can have subclasses.
PyObject *gk_slot_reader(PyObject *module, PyObject *unused) {
  static PyType_Slot slots[] = {{Py_tp_new, new_forwarder}, {Py_tp_descr_get, forward}, {0}};
  static PyType_Spec spec = {"gokern.SlotReader", sizeof(forwarder), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                             slots};
  return PyType_FromSpec(&spec);
}

enum { MOST_WORDS = 256 };
enum { NOTHING = -1, REAL = -2, FLAG = -3, INTEGER = -4 };  // where a tensor has its rank

// Appends an argument's words, and returns how many there are then, or 0.
static int append(PyObject *arg, int64_t *words, int count) {
  gk_value value;
  int device = GK_ANY_DEVICE, overflow;
  if (count + 3 + GK_MAX_RANK > MOST_WORDS) return 0;
  if (arg == Py_None || PyFloat_CheckExact(arg)) {
    words[count++] = arg == Py_None ? NOTHING : REAL;
  } else if (PyBool_Check(arg)) {
    words[count++] = FLAG, words[count++] = arg == Py_True;
  } else if (PyLong_CheckExact(arg)) {
    int64_t number = PyLong_AsLongAndOverflow(arg, &overflow);
    if (overflow) return 0;
    words[count++] = INTEGER, words[count++] = number > 1 ? 65 - __builtin_clzll(number - 1) : number;
    words[count++] = number & -(uint64_t)number;
  } else if (gk_take_tensor(arg, &value, &device)) {
    words[count++] = value.rank, words[count++] = value.dtype, words[count++] = device;
    for (int i = 0; i < value.rank; ++i) words[count++] = value.shape[i];
  } else {
    return 0;
  }
  return count;
}

// tuning_key(args, keywords) returns bytes that tell apart all that _describe does in _user/_autotune.py. It returns
// None unless there are only plain tensors, numbers and None, and no keywords.
PyObject *gk_tuning_key(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  if (count != 2 || !PyTuple_Check(given[0]) || !PyDict_Check(given[1]))
    return PyErr_Format(PyExc_TypeError, "tuning_key needs a tuple and a dict");
  int64_t words[MOST_WORDS];
  int size = 0;
  for (Py_ssize_t i = 0; i < PyTuple_Size(given[0]); ++i)
    if (!(size = append(PyTuple_GetItem(given[0], i), words, size))) break;
  if (size && !PyDict_Size(given[1])) return PyBytes_FromStringAndSize((char *)words, size * sizeof *words);
  PyErr_Clear();
  Py_RETURN_NONE;
}
