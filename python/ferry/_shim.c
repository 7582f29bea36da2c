// Calls libferry's functions for Python, at a fifth of the cost of ctypes, and
// packs descriptor tuples. It knows nothing of what the functions do.
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { kMaxArgs = 12 };

// On x86-64 and arm64, integers and pointers take their registers and 8-byte
// stack slots in order, and a double takes a register of another kind. So one
// type serves for every function.
typedef int64_t (*function)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                            int64_t, int64_t, double);

typedef struct {
  function address;
  char signature[];
} binding;

static int as_integer(PyObject *o, int64_t *out) {
  *out = PyLong_AsLongLong(o);
  return *out == -1 && PyErr_Occurred() ? -1 : 0;
}

static void widen(int64_t *restrict to, const int32_t *restrict from, Py_ssize_t n) {
  for (Py_ssize_t i = 0; i < n; i++) to[i] = from[i];
}

// Gives the address and count of 64-bit indices. *made is what to free afterwards.
static int as_indices(PyObject *o, Py_buffer *view, void **made, int64_t *out) {
  int is_list = PyList_Check(o);
  if (!is_list && PyObject_GetBuffer(o, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return -1;
  if (!is_list && (view->ndim != 1 || !strchr("ilq", view->format[0]) || view->format[1])) {
    PyErr_SetString(PyExc_TypeError, "not an array of int32 or int64");
    return -1;
  }
  Py_ssize_t n = out[1] = is_list ? PyList_Size(o) : view->shape[0];
  if (!is_list && view->itemsize == 8) return out[0] = (int64_t)view->buf, 0;
  int64_t *wide = *made = PyMem_Malloc(8 * n);
  if (!(out[0] = (int64_t)wide)) return PyErr_NoMemory(), -1;
  if (!is_list) return widen(wide, view->buf, n), 0;
  for (Py_ssize_t i = 0; i < n; i++) {
    PyObject *item = PyList_GetItem(o, i);
    if (!item || as_integer(item, &wide[i])) return -1;
  }
  return 0;
}

// The letters of a signature are explained in _lib.py.
static PyObject *call(PyObject *self, PyObject *const *args, Py_ssize_t n) {
  const binding *b = (const binding *)PyBytes_AsString(self);
  if ((size_t)n != strlen(b->signature) - 1) return PyErr_Format(PyExc_TypeError, "%zd arguments for %s", n, b->signature);
  Py_buffer views[kMaxArgs];
  void *made[kMaxArgs] = {0};
  int64_t a[kMaxArgs] = {0}, *next = a, result = 0;
  double real = 0;
  int failed = 0, i = 0;
  for (; i < n && !failed; i++) {
    char letter = b->signature[i + 1];
    views[i].obj = NULL;
    if (letter == 'd') {
      failed = (real = PyFloat_AsDouble(args[i])) == -1 && PyErr_Occurred();
    } else if (letter == 'x') {
      failed = as_indices(args[i], &views[i], &made[i], next), next += 2;
    } else if (letter == 'i' || letter == 'q' || (letter == 'p' && PyLong_Check(args[i]))) {
      failed = as_integer(args[i], next++);
    } else {
      if (args[i] != Py_None && !(failed = PyObject_GetBuffer(args[i], &views[i], PyBUF_C_CONTIGUOUS)) && (letter != 'b' || views[i].len))
        next[0] = (int64_t)views[i].buf;
      if (next++, letter == 'b') *next++ = views[i].obj ? views[i].len : 0;
    }
  }
  if (!failed) {
    Py_BEGIN_ALLOW_THREADS
    result = b->address(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], real);
    Py_END_ALLOW_THREADS
  }
  while (i--) {
    if (views[i].obj) PyBuffer_Release(&views[i]);
    if (made[i]) PyMem_Free(made[i]);
  }
  return failed ? NULL : PyLong_FromLongLong(b->signature[0] == 'i' ? (int)result : result);
}

static PyObject *bind(PyObject *module, PyObject *packed) {
  static PyMethodDef method = {"libferry", (PyCFunction)call, METH_FASTCALL};
  return PyCFunction_New(&method, packed);
}

static PyObject *pack(PyObject *module, PyObject *args) {
  PyObject *list;
  Py_ssize_t fields;
  if (!PyArg_ParseTuple(args, "O!n", &PyList_Type, &list, &fields)) return NULL;
  Py_ssize_t n = PyList_Size(list);
  PyObject *bytes = PyBytes_FromStringAndSize(NULL, 24 * n);
  int64_t *out = bytes ? (int64_t *)PyBytes_AsString(bytes) : NULL;
  for (Py_ssize_t i = 0; bytes && i < n; i++) {
    PyObject *tuple = PyList_GetItem(list, i);
    int good = tuple && PyTuple_Check(tuple) && PyTuple_Size(tuple) == fields;
    for (int field = 0; good && field < 3; field++, out++) good = !as_integer(PyTuple_GetItem(tuple, field), out) && *out >= 0;
    if (!good) {
      Py_CLEAR(bytes);
      PyErr_Format(PyExc_TypeError, "item %zd is not one", i);
    }
  }
  return bytes;
}

PyMODINIT_FUNC PyInit__shim(void) {
  static PyMethodDef methods[] = {{"bind", bind, METH_O}, {"pack", pack, METH_VARARGS}, {0}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_shim", NULL, 0, methods};
  return PyModuleDef_Init(&module);
}
