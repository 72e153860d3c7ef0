/* How Python's signal handlers reach a running call. runtime/interrupts.py is the other half. */
#include "module.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local PyObject *check; /* raises if this thread's call should stop */

/* Only the main thread runs handlers. Others leave the GIL alone unless they have a check, because
   asking for it while Python exits would end them under their workers' feet. */
int phg_poll_python(phg_call *call) {
    if (!check && syscall(SYS_gettid) != getpid()) return 0;
    PyEval_RestoreThread(call->caller);
    int raised = PyErr_CheckSignals() < 0;
    if (!raised && check) {
        PyObject *result = PyObject_CallNoArgs(check);
        raised = !result;
        Py_XDECREF(result);
    }
    PyEval_SaveThread();
    return raised;
}

/* call_guarded(function, on_error, poll, argument). Python code could not do this: a signal's
   handler can raise as a function is entered, before its first `try`. */
PyObject *phg_call_guarded(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "expected 4 arguments, not %zd", count);
    PyObject *outer = check, *type, *error, *traceback;
    check = args[2];
    PyObject *result = PyObject_CallOneArg(args[0], args[3]);
    check = outer;
    if (result) return result;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    result = PyObject_CallFunctionObjArgs(args[1], error, args[3], NULL);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return result;
}

static volatile sig_atomic_t interrupts;
static void (*pythons_handler)(int);

static void count_and_pass_on(int number) {
    interrupts++;
    pythons_handler(number);
}

/* Other threads cannot see that Python has had a SIGINT, so a counter goes before its handler.
   `signal.signal` removes the counter, and the next call here puts it back. */
PyObject *phg_count_interrupts(PyObject *module, PyObject *unused) {
    struct sigaction action;
    sigaction(SIGINT, NULL, &action);
    void (*current)(int) = action.sa_handler;
    int is_function = !(action.sa_flags & SA_SIGINFO) && current != SIG_DFL && current != SIG_IGN;
    if (is_function && (!pythons_handler || current == pythons_handler)) {
        pythons_handler = current;
        action.sa_handler = count_and_pass_on;
        sigaction(SIGINT, &action, NULL);
    }
    return PyLong_FromLong(interrupts);
}
