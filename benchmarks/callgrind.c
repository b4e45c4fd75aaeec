// A Python module that switches valgrind's callgrind, and has a clock that runs as much slower as callgrind does.
#include <Python.h>
#include <time.h>
#include <valgrind/callgrind.h>

static double slowdown = 1, real_at_change, shown_at_change;

static double real_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static double shown_seconds(void) { return shown_at_change + (real_seconds() - real_at_change) / slowdown; }

static PyObject *perf_counter(PyObject *module, PyObject *none) { return PyFloat_FromDouble(shown_seconds()); }

static PyObject *slow_the_clock(PyObject *module, PyObject *factor) {
  shown_at_change = shown_seconds();
  real_at_change = real_seconds();
  slowdown = PyFloat_AsDouble(factor);
  Py_RETURN_NONE;
}

static PyObject *instrument(PyObject *module, PyObject *none) {
  CALLGRIND_START_INSTRUMENTATION;
  Py_RETURN_NONE;
}

static PyObject *count_this_thread(PyObject *module, PyObject *none) {
  CALLGRIND_TOGGLE_COLLECT;
  Py_RETURN_NONE;
}

static PyObject *dump(PyObject *module, PyObject *none) {
  CALLGRIND_DUMP_STATS;
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"perf_counter", perf_counter, METH_NOARGS},
    {"slow_the_clock", slow_the_clock, METH_O},
    {"instrument", instrument, METH_NOARGS},
    {"count_this_thread", count_this_thread, METH_NOARGS},
    {"dump", dump, METH_NOARGS},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "callgrind", NULL, -1, functions};

PyMODINIT_FUNC PyInit_callgrind(void) { return PyModule_Create(&definition); }
