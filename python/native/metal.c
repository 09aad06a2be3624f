#include "metal.h"

static bool dispatch(void *runtime, const df_metal_dispatch *given) {
    const PyGILState_STATE state = PyGILState_Ensure();
    const int32_t *groups = given->threadgroups;
    PyObject *result = PyObject_CallMethod(
        runtime, "dispatch", "s(iii)iy#y#", given->kernel, groups[0], groups[1], groups[2],
        given->threads, given->bytes, (Py_ssize_t)given->byte_count, given->buffers,
        (Py_ssize_t)(given->buffer_count * sizeof *given->buffers));
    const bool encoded = result != NULL;
    Py_XDECREF(result);
    PyGILState_Release(state);
    return encoded;
}

df_metal_encoder *metal_encoder_for(PyObject *runtime, int32_t cores) {
    static _Thread_local df_metal_encoder encoder;
    encoder = (df_metal_encoder){.dispatch = dispatch, .user = runtime, .cores = cores};
    return &encoder;
}
