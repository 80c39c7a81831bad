// DLPack capsules, in and out.
#include <stdlib.h>

#include "binding.h"

static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";

static const uint8_t codes[GK_DTYPES] = {
    [GK_UINT8] = DL_UINT,      [GK_INT32] = DL_INT,         [GK_INT64] = DL_INT,         [GK_FLOAT16] = DL_FLOAT,
    [GK_BFLOAT16] = DL_BFLOAT, [GK_FLOAT32] = DL_FLOAT,     [GK_FLOAT64] = DL_FLOAT,     [GK_BOOL] = DL_BOOL,
    [GK_INT8] = DL_INT,        [GK_INT16] = DL_INT,         [GK_UINT16] = DL_UINT,       [GK_UINT32] = DL_UINT,
    [GK_UINT64] = DL_UINT,     [GK_COMPLEX64] = DL_COMPLEX, [GK_COMPLEX128] = DL_COMPLEX};

int gk_read_dlpack(const dl_tensor *tensor, gk_value *value) {
  int dtype = GK_UINT8;
  while (dtype < GK_DTYPES && (codes[dtype] != tensor->code || 8 * gk_itemsize[dtype] != tensor->bits)) ++dtype;
  if (dtype == GK_DTYPES || tensor->lanes != 1 || tensor->rank < 0 || tensor->rank > GK_MAX_RANK) return 0;
  uint64_t size = gk_itemsize[dtype], dense = size;
  for (int i = tensor->rank - 1; i >= 0; --i) {
    value->shape[i] = tensor->shape[i];
    value->strides[i] = tensor->strides ? tensor->strides[i] * size : dense;
    dense *= tensor->shape[i];
  }
  value->kind = GK_ARRAY, value->dtype = dtype, value->rank = tensor->rank, value->swapped = value->read_only = 0;
  value->data = dense ? (char *)tensor->data + tensor->byte_offset : NULL;  // an empty array's may be junk
  return 1;
}

// Looks into a capsule without consuming it, so its own destructor calls the deleter, exactly once.
// Returns (address, dtype, shape, strides, device type, device, writable).
PyObject *gk_peek_dlpack(PyObject *module, PyObject *capsule) {
  const dl_tensor *tensor;
  int writable = 1;
  if (PyCapsule_IsValid(capsule, VERSIONED)) {
    dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
    if (managed->version.major != 1)
      return PyErr_Format(PyExc_TypeError, "its DLPack version is %u, not 1", managed->version.major);
    tensor = &managed->tensor;
    writable = !(managed->flags & (DL_READ_ONLY | DL_COPIED));
  } else if (PyCapsule_IsValid(capsule, LEGACY)) {
    tensor = &((dl_legacy *)PyCapsule_GetPointer(capsule, LEGACY))->tensor;
  } else {
    return PyErr_Format(PyExc_TypeError, "its __dlpack__ returned no unused DLPack capsule");
  }
  gk_value value;
  if (!gk_read_dlpack(tensor, &value))
    return PyErr_Format(PyExc_TypeError, "it has %d dimensions of DLPack type code %d with %d bits", tensor->rank,
                        tensor->code, tensor->bits * tensor->lanes);
  return Py_BuildValue("NiNNiiN", PyLong_FromVoidPtr(value.data), value.dtype, gk_tuple(value.shape, value.rank, 1),
                       gk_tuple(value.strides, value.rank, 1), tensor->device_type, tensor->device_id,
                       PyBool_FromLong(writable));
}

typedef struct {
  union {
    dl_legacy legacy;
    dl_versioned versioned;
  };
  PyObject *owner;
  int64_t lengths[];  // the shape, then the strides
} loan;

// A consumer may call this from any thread, and after the interpreter has gone.
static void end_loan(void *managed) {
  if (Py_IsInitialized()) {
    PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(((loan *)managed)->owner);
    PyGILState_Release(state);
  }
  free(managed);
}

static void end_legacy(dl_legacy *managed) { end_loan(managed); }
static void end_versioned(dl_versioned *managed) { end_loan(managed); }

// A consumer renames the capsule, and then calls the deleter itself.
static void drop_capsule(PyObject *capsule) {
  const char *name = PyCapsule_GetName(capsule);
  if (PyCapsule_IsValid(capsule, LEGACY) || PyCapsule_IsValid(capsule, VERSIONED))
    end_loan(PyCapsule_GetPointer(capsule, name));
}

// Takes (operand, owner, device type, device, versioned). The capsule keeps the owner alive.
PyObject *gk_export_dlpack(PyObject *module, PyObject *args) {
  PyObject *operand, *owner;
  int device_type, device_id, versioned;
  gk_value value;
  if (!PyArg_ParseTuple(args, "O!Oiip", &PyTuple_Type, &operand, &owner, &device_type, &device_id, &versioned) ||
      gk_read_value(operand, &value) < 0)
    return NULL;
  loan *l = malloc(sizeof(loan) + 2 * value.rank * sizeof(int64_t));
  if (!l) return PyErr_NoMemory();
  int size = gk_itemsize[value.dtype];
  dl_tensor tensor = {value.data, device_type,        device_id,
                      value.rank, codes[value.dtype], 8 * size,
                      1,          l->lengths,         l->lengths + value.rank,
                      0};
  for (int i = 0; i < value.rank; ++i) tensor.shape[i] = value.shape[i], tensor.strides[i] = value.strides[i] / size;
  if (versioned) l->versioned = (dl_versioned){{1, 0}, l, end_versioned, value.read_only ? DL_READ_ONLY : 0, tensor};
  else l->legacy = (dl_legacy){tensor, l, end_legacy};
  l->owner = Py_NewRef(owner);
  PyObject *capsule = PyCapsule_New(l, versioned ? VERSIONED : LEGACY, drop_capsule);
  if (!capsule) end_loan(l);
  return capsule;
}
