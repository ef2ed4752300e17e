/* Reading tensors through DLPack's C exchange protocol. */
#include "extension.h"

static bool ask_host(const launcher *owner, PyObject *type, framework *found) {
    PyObject *answer = PyObject_CallMethod(owner->host, "framework", "(O)", type), *capsule;
    int always_writable = 0;
    if (answer && PyArg_ParseTuple(answer, "Op", &capsule, &always_writable)) {
        const dl_exchange *exchange =
            PyCapsule_IsValid(capsule, DL_CAPSULE_NAME) ? PyCapsule_GetPointer(capsule, DL_CAPSULE_NAME) : NULL;
        while (exchange && exchange->major != DL_MAJOR_VERSION) exchange = exchange->older;
        *found = (framework){exchange, always_writable};
    }
    Py_XDECREF(answer);
    return !PyErr_Occurred();
}

bool find_framework(launcher *owner, PyObject *object, framework *found) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    for (int i = 0; i < CACHED_TYPES; i++) {
        if (owner->cache[i].type != type) continue;
        *found = owner->cache[i].framework;
        return true;
    }
    if (!ask_host(owner, type, found)) return false;
    unsigned slot = owner->next_cached++ % CACHED_TYPES;
    PyObject *evicted = owner->cache[slot].type;
    owner->cache[slot].type = Py_NewRef(type); /* or another type could come to have its address */
    owner->cache[slot].framework = *found;
    Py_XDECREF(evicted);
    return true;
}

static void copy_view(const dl_view *view, qk_tensor *tensor) {
    tensor->address = (uintptr_t)view->data + view->byte_offset;
    tensor->device_type = view->device_type;
    tensor->device = view->device;
    tensor->dtype = (uint16_t)((view->lanes == 1 ? view->type_code : 0xff) << 8 | view->bits);
    tensor->rank = view->rank;
    if (view->rank < 0 || view->rank > QK_MAX_DIMENSIONS) return; /* the launcher refuses it */
    uint64_t dense_stride = 1;                                    /* before DLPack 1.2, no strides meant row-major */
    for (int i = view->rank - 1; i >= 0; i--) {
        tensor->sizes[i] = view->sizes[i];
        tensor->strides[i] = view->strides ? view->strides[i] : (int64_t)dense_stride;
        dense_stride *= (uint64_t)view->sizes[i];
    }
}

/* The export ends at once: the caller's reference keeps the memory alive, unless it was a copy. */
static bool read_owned(const invocation *self, const char *name, PyObject *object, framework source, qk_tensor *tensor,
                       uint64_t *flags) {
    dl_owned *owned;
    if (source.exchange->export_owned(object, &owned)) return refuse_because(self, name, "cannot be read by DLPack");
    *flags = owned->flags;
    copy_view(&owned->view, tensor);
    if (owned->release) owned->release(owned);
    return !(*flags & DL_COPIED) || refuse(self, "%s can be exported only as a copy. Pass a plain tensor.", name);
}

bool read_tensor(const invocation *self, const char *name, PyObject *object, framework source, qk_tensor *tensor) {
    uint64_t flags;
    if (!source.exchange->export_view) return read_owned(self, name, object, source, tensor, &flags);
    dl_view view;
    if (source.exchange->export_view(object, &view)) return refuse_because(self, name, "cannot be read by DLPack");
    copy_view(&view, tensor);
    return true;
}

bool check_writable(const invocation *self, const char *name, PyObject *object, framework source) {
    if (source.always_writable) return true;
    qk_tensor tensor;
    uint64_t flags = 0;
    if (!read_owned(self, name, object, source, &tensor, &flags)) return false;
    return !(flags & DL_READ_ONLY) || refuse(self, "%s is read-only, and the call writes to it.", name);
}
