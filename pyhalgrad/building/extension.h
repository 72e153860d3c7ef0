/* A user's extension. Its source defines NAME, INIT, and `operators`, which gives their pickle. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

static const char *operators(Py_ssize_t *size);

static int populate(PyObject *module) {
    Py_ssize_t size;
    const char *data = operators(&size);
    PyObject *loader = PyImport_ImportModule("pyhalgrad.building.loader");
    PyObject *result = loader ? PyObject_CallMethod(loader, "populate", "Oy#", module, data, size) : NULL;
    int status = result ? 0 : -1;
    Py_XDECREF(loader);
    Py_XDECREF(result);
    return status;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)populate}, {0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, NAME, NULL, 0, NULL, slots};

PyMODINIT_FUNC INIT(void) { return PyModuleDef_Init(&definition); }
