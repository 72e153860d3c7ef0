/* The extension that holds the prebuilt programs. They are looked up by symbol, so it is empty. */
#include <Python.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, NULL};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
