/* DLPack's C exchange protocol for tensors.py, whose tensors each keep a dl_owned at the address `_exported`. */
#include <Python.h>

#include "exchange.h"

static _Thread_local void *current_streams[8];

void fake_set_stream(int device, void *stream) { current_streams[device] = stream; }

static int current_stream(int32_t device_type, int32_t device, void **stream) {
    *stream = device_type == 2 ? current_streams[device] : NULL;
    return 0;
}

static int export_owned(void *object, dl_owned **owned) {
    static PyObject *name;
    if (!name) name = PyUnicode_InternFromString("_exported");
    PyObject *address = PyObject_GetAttr(object, name);
    if (!address) return -1;
    *owned = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return 0;
}

static int export_view(void *object, dl_view *view) {
    dl_owned *owned;
    if (export_owned(object, &owned)) return -1;
    *view = owned->view;
    return 0;
}

dl_exchange fake_exchange = {1, 3, NULL, NULL, export_owned, NULL, export_view, current_stream};

/* A later major version, which leads to an earlier one that has only the required functions. */
static const dl_exchange minimal = {1, 2, NULL, NULL, export_owned, NULL, NULL, current_stream};
dl_exchange fake_future_exchange = {.major = 2, .older = &minimal};

/* Passes another framework's CPU tensors off as being on device 0. */
static const dl_exchange *disguised;

void fake_disguise(const dl_exchange *exchange) { disguised = exchange; }

static int export_disguised(void *object, dl_view *view) {
    if (disguised->export_view(object, view)) return -1;
    view->device_type = 2;
    return 0;
}

dl_exchange fake_disguising_exchange = {1, 3, NULL, NULL, NULL, NULL, export_disguised, current_stream};
