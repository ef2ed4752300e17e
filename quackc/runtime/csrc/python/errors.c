/* Raising refusals. */
#include "extension.h"

bool refuse(const invocation *self, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *reason = PyUnicode_FromFormatV(format, values);
    va_end(values);
    if (reason) PyErr_Format(self->launcher->error_type, "%s: %U", self->function_name, reason);
    Py_XDECREF(reason);
    return false;
}

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

bool refuse_because(const invocation *self, const char *name, const char *problem) {
    if (!PyErr_Occurred()) return refuse(self, "%s %s.", name, problem);
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyObject *cause = take_exception();
    /* Only the first line: torch adds a C++ stack trace. */
    PyObject *text = PyObject_Str(cause);
    PyObject *lines = text ? PyObject_CallMethod(text, "partition", "s", "\n") : NULL;
    if (lines) refuse(self, "%s %s: %U", name, problem, PyTuple_GetItem(lines, 0));
    Py_XDECREF(lines);
    Py_XDECREF(text);
    PyObject *refusal = take_exception();
    PyException_SetCause(refusal, cause);
    PyErr_SetObject((PyObject *)Py_TYPE(refusal), refusal);
    Py_DECREF(refusal);
    return false;
}

bool raise_error(PyObject *error_type, const char *function_name, const qk_error *error) {
    if (PyErr_Occurred()) return false;
    if (function_name) PyErr_Format(error_type, "%s: %s", function_name, error->text);
    else PyErr_Format(error_type, "%s", error->text);
    return false;
}
