/* The Python extension: calls a driver without the GIL, and lends pooled memory to NumPy. */
#include "module.h"

typedef struct {
    PyObject_HEAD
    void *data;
    Py_ssize_t size;
} Block;

static void block_free(PyObject *self) {
    phg_give_back(((Block *)self)->data);
    Py_TYPE(self)->tp_free(self);
}

static int block_view(PyObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, self, ((Block *)self)->data, ((Block *)self)->size, 0, flags);
}

static PyBufferProcs block_buffer = {block_view, NULL};
static PyTypeObject BlockType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pyhalgrad._native.Block",
    .tp_basicsize = sizeof(Block),
    .tp_dealloc = block_free,
    .tp_as_buffer = &block_buffer,
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

static PyObject *allocate(PyObject *module, PyObject *size) {
    Py_ssize_t bytes = PyLong_AsSsize_t(size);
    void *data = bytes < 0 ? NULL : phg_take(bytes);
    if (!data) return PyErr_Format(PyExc_MemoryError, "cannot allocate a result of %S bytes", size);
    Block *block = PyObject_New(Block, &BlockType);
    if (!block) return phg_give_back(data), NULL;
    block->data = data;
    block->size = bytes;
    return (PyObject *)block;
}

typedef struct { char *to; const char *from; int64_t size; } copy_job;
#define COPY_CHUNK (1 << 20)

static int copy_chunk(void *user_context, void *frame, int64_t tile, int64_t task, bool is_last) {
    copy_job *j = frame;
    int64_t start = tile * COPY_CHUNK;
    memcpy(j->to + start, j->from + start, phg_min(COPY_CHUNK, j->size - start));
    return 0;
}

static PyObject *copy(PyObject *module, PyObject *args) {
    Py_buffer to, from;
    phg_call call = {0};
    if (!PyArg_ParseTuple(args, "w*y*i", &to, &from, &call.threads)) return NULL;
    copy_job j = {to.buf, from.buf, phg_min(to.len, from.len)};
    Py_BEGIN_ALLOW_THREADS
    phg_run(&call, 0, copy_chunk, &j, (j.size + COPY_CHUNK - 1) / COPY_CHUNK, 0, j.size / 4.0);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    Py_RETURN_NONE;
}

/* call(entry, args, sizes, tape, phase, threads, context, stream[, timings]): None, or (status, values, text).
   Each of `args` is a contiguous buffer, an address, or a float. It raises what a signal's handler does. */
static PyObject *call(PyObject *module, PyObject *arguments) {
    unsigned long long entry, context, stream, timings = 0;
    PyObject *items, *result = NULL;
    Py_buffer sizes, tape;
    phg_call c = {0};
    if (!PyArg_ParseTuple(arguments, "KO!y*y*iiKK|K", &entry, &PyList_Type, &items, &sizes, &tape,
                          &c.phase, &c.threads, &context, &stream, &timings))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(items), held = 0;
    struct { Py_buffer view; double number; } *slots = PyMem_Calloc(count + 1, sizeof *slots);
    c.args = PyMem_Calloc(count + 1, sizeof(void *));
    if (!slots || !c.args) PyErr_NoMemory();
    for (; !PyErr_Occurred() && held < count; held++) {
        PyObject *item = PyList_GET_ITEM(items, held);
        if (PyFloat_Check(item)) {
            slots[held].number = PyFloat_AS_DOUBLE(item);
            c.args[held] = &slots[held].number;
        } else if (PyLong_Check(item)) {
            c.args[held] = PyLong_AsVoidPtr(item);
        } else if (PyObject_GetBuffer(item, &slots[held].view, PyBUF_SIMPLE) == 0) {
            c.args[held] = slots[held].view.buf;
        }
    }
    if (!PyErr_Occurred()) {
        c.sizes = sizes.buf;
        c.tape = tape.buf;
        c.context = (void *)(uintptr_t)context;
        c.stream = (void *)(uintptr_t)stream;
        c.timings = (phg_timing *)(uintptr_t)timings;
        c.poll = phg_poll_python;
        c.caller = PyEval_SaveThread();
        int status = ((int (*)(phg_call *))(uintptr_t)entry)(&c);
        PyEval_RestoreThread(c.caller);
        if (!status) result = Py_NewRef(Py_None);
        else if (status != PHG_INTERRUPTED)
            result = Py_BuildValue("iy#y", status, (char *)c.values, (Py_ssize_t)sizeof c.values, c.error);
    }
    while (held--) PyBuffer_Release(&slots[held].view);
    PyMem_Free(slots);
    PyMem_Free(c.args);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&tape);
    return result;
}

static PyObject *cpu_count(PyObject *module, PyObject *unused) { return PyLong_FromLong(phg_cpu_count()); }
static PyObject *bytes_in_use(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(phg_bytes_in_use()); }
static PyObject *memory_limit(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(phg_memory_limit()); }
static PyObject *memory_room(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(phg_memory_room()); }

static PyObject *take_limits_from(PyObject *module, PyObject *folder) {
    PyObject *bytes;
    if (!PyUnicode_FSConverter(folder, &bytes)) return NULL;
    phg_take_limits_from(PyBytes_AS_STRING(bytes)); /* It keeps the text, so `bytes` is never freed. */
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"allocate", allocate, METH_O, "A writable block from the pool, which goes back when freed."},
    {"copy", copy, METH_VARARGS, "Copy one buffer to another, on several threads."},
    {"call", call, METH_VARARGS, "Call a driver."},
    {"call_guarded", (PyCFunction)(void (*)(void))phg_call_guarded, METH_FASTCALL,
     "function(argument), whose long calls run poll(); if that raises, on_error(error, argument)."},
    {"count_interrupts", phg_count_interrupts, METH_NOARGS, "How many SIGINTs have been seen."},
    {"cpu_count", cpu_count, METH_NOARGS, "The CPUs that this process may keep busy."},
    {"bytes_in_use", bytes_in_use, METH_NOARGS, "The bytes of the pool's blocks that are taken."},
    {"memory_limit", memory_limit, METH_NOARGS, "The bytes of the machine or of the container."},
    {"memory_room", memory_room, METH_NOARGS, "The bytes left under a container's limit."},
    {"take_limits_from", take_limits_from, METH_O, "Read the limits from a folder like /proc/self."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    return PyType_Ready(&BlockType) < 0 ? NULL : PyModule_Create(&definition);
}
