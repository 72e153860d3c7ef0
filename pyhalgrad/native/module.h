/* What the Python extension's files share. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "runtime.h"

int phg_poll_python(phg_call *);
PyObject *phg_call_guarded(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *phg_count_interrupts(PyObject *module, PyObject *unused);
