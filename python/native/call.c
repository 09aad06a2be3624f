#include "call.h"

#include <stdarg.h>

static PyTypeObject *tensor_type;
static PyObject *dtypes[OTHER_ELEMENT];
static struct {
    PyObject *contiguous, *data_ptr, *device, *dtype, *flags, *indices, *new_empty, *requires_grad,
        *shape, *stride, *workspace;
} names;

int call_import_torch(void) {
    static const char *const dtype_names[] = {"float32", "bfloat16", "float16", "int32", "bool"};
    PyObject *torch = PyImport_ImportModule("torch");
    if (!torch) {
        return -1;
    }
    tensor_type = (PyTypeObject *)PyObject_GetAttrString(torch, "Tensor");
    for (int i = 0; i < OTHER_ELEMENT && !PyErr_Occurred(); i++) {
        dtypes[i] = PyObject_GetAttrString(torch, dtype_names[i]);
    }
    Py_DECREF(torch);

    names.contiguous = PyUnicode_InternFromString("contiguous");
    names.data_ptr = PyUnicode_InternFromString("data_ptr");
    names.device = PyUnicode_InternFromString("device");
    names.dtype = PyUnicode_InternFromString("dtype");
    names.flags = PyUnicode_InternFromString("flags");
    names.indices = PyUnicode_InternFromString("indices");
    names.new_empty = PyUnicode_InternFromString("new_empty");
    names.requires_grad = PyUnicode_InternFromString("requires_grad");
    names.shape = PyUnicode_InternFromString("shape");
    names.stride = PyUnicode_InternFromString("stride");
    names.workspace = PyUnicode_InternFromString("workspace");
    return PyErr_Occurred() ? -1 : 0;
}

/* ---- The life of a call ---------------------------------------------------------------------- */

call call_begin(PyObject *frame) {
    call self = {0};
    int backend = 0;
    unsigned long long stream = 0;
    unsigned long long fault = 0;
    self.failed =
        !PyArg_ParseTuple(frame, "OOpiIiKK", &self.runtime, &self.device, &self.grad_enabled,
                          &backend, &self.context.switches, &self.context.threads, &stream, &fault);
    self.context.backend = (df_backend)backend;
    self.context.stream = (void *)(uintptr_t)stream;   // NOLINT(performance-no-int-to-ptr)
    self.context.fault = (uint32_t *)(uintptr_t)fault; // NOLINT(performance-no-int-to-ptr)
    if (self.context.threads > DF_MAX_THREADS) {
        self.context.threads = DF_MAX_THREADS;
    }
    return self;
}

PyObject *call_end(call *self, PyObject *result) {
    result = self->failed ? NULL : Py_NewRef(result);
    for (int i = 0; i < self->held_count; i++) {
        Py_DECREF(self->held[i]);
    }
    return result;
}

void call_fail(call *self, PyObject *type, const char *format, ...) {
    if (self->failed) {
        return;
    }
    self->failed = true;
    va_list values;
    va_start(values, format);
    PyErr_FormatV(type, format, values);
    va_end(values);
}

void call_check(call *self, df_status status) {
    if (status != DF_OK) {
        call_fail(self, status == DF_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError, "%s",
                  df_last_error());
    }
}

/* Passes on what a Python function returned, noting a failure. */
static PyObject *checked(call *self, PyObject *result) {
    self->failed |= !result;
    return result;
}

/* Keeps a new reference until the call ends. */
static PyObject *hold(call *self, PyObject *object) {
    if (!checked(self, object)) {
        return NULL;
    }
    if (self->held_count == MAX_HELD) {
        Py_DECREF(object);
        call_fail(self, PyExc_SystemError, "a call made more than %d objects", MAX_HELD);
        return NULL;
    }
    self->held[self->held_count++] = object;
    return object;
}

static PyObject *attribute(call *self, PyObject *object, PyObject *name) {
    return self->failed ? NULL : checked(self, PyObject_GetAttr(object, name));
}

/* Calls a method with one argument, or with none if `argument` is NULL. */
static PyObject *method(call *self, PyObject *object, PyObject *name, PyObject *argument) {
    return self->failed ? NULL
                        : checked(self, PyObject_CallMethodObjArgs(object, name, argument, NULL));
}

/* ---- Attributes of a tensor ------------------------------------------------------------------ */

static void *address_of(call *self, PyObject *object) {
    PyObject *number = method(self, object, names.data_ptr, NULL);
    if (!number) {
        return NULL;
    }
    void *address = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    self->failed |= !address && PyErr_Occurred();
    return address;
}

static element element_of(call *self, PyObject *object) {
    PyObject *dtype = attribute(self, object, names.dtype);
    int index = 0;
    while (index < OTHER_ELEMENT && dtypes[index] != dtype) {
        index++;
    }
    Py_XDECREF(dtype);
    return (element)index;
}

static void unpack_integers(call *self, PyObject *tuple, int count, int64_t *values) {
    for (int i = 0; i < count && !self->failed; i++) {
        PyObject *item = checked(self, PyTuple_GetItem(tuple, i));
        values[i] = item ? PyLong_AsLongLong(item) : 0;
        self->failed |= values[i] < 0 && PyErr_Occurred();
    }
}

void refuse_gradients(call *self, const char *name, PyObject *object) {
    if (!self->grad_enabled) {
        return;
    }
    PyObject *required = attribute(self, object, names.requires_grad);
    if (required == Py_True) {
        call_fail(self, PyExc_RuntimeError,
                  "%s needs gradients, and deltafold is for inference only: "
                  "call it under torch.inference_mode() or torch.no_grad()",
                  name);
    }
    Py_XDECREF(required);
}

static void check_device(call *self, const char *name, PyObject *object) {
    PyObject *device = attribute(self, object, names.device);
    if (device && PyObject_RichCompareBool(device, self->device, Py_EQ) != 1) {
        call_fail(self, PyExc_ValueError, "%s is on %S, but the call runs on %S", name, device,
                  self->device);
    }
    Py_XDECREF(device);
}

static void refuse_shape(call *self, const char *name, PyObject *shape, extent expected) {
    char text[MAX_RANK * 24] = "";
    size_t length = 0;
    for (int i = 0; i < expected.rank; i++) {
        const char *format = expected.size[i] == ANY_SIZE ? "%s*" : "%s%lld";
        length += (size_t)PyOS_snprintf(text + length, sizeof text - length, format, i ? ", " : "",
                                        (long long)expected.size[i]);
    }
    call_fail(self, PyExc_ValueError, "%s must have shape [%s], not %S", name, text, shape);
}

static void read_sizes(call *self, const char *name, PyObject *object, extent expected,
                       int64_t *sizes) {
    PyObject *shape = attribute(self, object, names.shape);
    if (!shape) {
        return;
    }
    bool matches = PyTuple_Size(shape) == expected.rank;
    if (matches) {
        unpack_integers(self, shape, expected.rank, sizes);
    }
    for (int i = 0; i < expected.rank; i++) {
        matches &= expected.size[i] == ANY_SIZE || expected.size[i] == sizes[i];
    }
    if (!matches) {
        refuse_shape(self, name, shape, expected);
    }
    Py_DECREF(shape);
}

/* Returns whether the tensor is expanded: the library would take its stride of 0 for "packed". */
static bool read_strides(call *self, PyObject *object, int rank, tensor *view) {
    PyObject *strides = method(self, object, names.stride, NULL);
    unpack_integers(self, strides, rank, view->stride);
    Py_XDECREF(strides);
    bool expanded = false;
    bool empty = false;
    for (int i = 0; i < rank; i++) {
        empty |= view->size[i] == 0;
        if (view->size[i] <= 1) {
            view->stride[i] = 0;
        } else {
            expanded |= view->stride[i] == 0;
        }
    }
    return expanded && !empty;
}

bool is_tensor(PyObject *object) { return PyObject_TypeCheck(object, tensor_type); }

static tensor read_tensor(call *self, const char *name, PyObject *object, tensor_use use,
                          extent expected) {
    tensor view = {0};
    if (self->failed) {
        return view;
    }
    if (!is_tensor(object)) {
        call_fail(self, PyExc_TypeError, "%s must be a torch.Tensor, not %S", name,
                  Py_TYPE(object));
    }
    check_device(self, name, object);
    read_sizes(self, name, object, expected, view.size);
    view.element = element_of(self, object);
    if (read_strides(self, object, expected.rank, &view)) {
        if (use == WRITE) {
            call_fail(self, PyExc_ValueError, "%s is written to, so it may not be expanded", name);
        }
        object = hold(self, method(self, object, names.contiguous, NULL));
        read_strides(self, object, expected.rank, &view);
    }
    view.data = address_of(self, object);
    return view;
}

/* ---- Floating-point tensors ------------------------------------------------------------------ */

tensor read_floats(call *self, const char *name, PyObject *object, tensor_use use,
                   extent expected) {
    tensor view = read_tensor(self, name, object, use, expected);
    if (view.element > F16) {
        call_fail(self, PyExc_TypeError, "%s must be float32, bfloat16 or float16", name);
    }
    refuse_gradients(self, name, object);
    return view;
}

float *read_packed_f32(call *self, const char *name, PyObject *object, tensor_use use,
                       extent expected) {
    tensor view = read_floats(self, name, object, use, expected);
    bool packed = true;
    int64_t stride = 1;
    for (int i = expected.rank - 1; i >= 0; i--) {
        packed &= view.stride[i] == 0 || view.stride[i] == stride;
        stride *= view.size[i];
    }
    if (view.element != F32 || !packed) {
        call_fail(self, PyExc_TypeError, "%s must be float32 and contiguous", name);
    }
    return view.data;
}

df_matrix as_matrix(tensor matrix) {
    return (df_matrix){matrix.data, (df_dtype)matrix.element, matrix.stride[0], matrix.stride[1]};
}

df_matrix read_matrix(call *self, const char *name, PyObject *object, tensor_use use, int64_t rows,
                      int64_t columns) {
    return as_matrix(read_floats(self, name, object, use, (extent){2, {rows, columns}}));
}

df_matrix read_output(call *self, const char *name, PyObject **out, PyObject *like, int64_t rows,
                      int64_t columns) {
    if (self->failed || *out != Py_None) {
        return read_matrix(self, name, *out, WRITE, rows, columns);
    }
    /* torch parses separate sizes much faster than a tuple of them. */
    PyObject *height = hold(self, PyLong_FromLongLong(rows));
    PyObject *width = hold(self, PyLong_FromLongLong(columns));
    if (!self->failed) {
        *out = hold(self, PyObject_CallMethodObjArgs(like, names.new_empty, height, width, NULL));
    }
    return (df_matrix){.data = address_of(self, *out), .dtype = (df_dtype)element_of(self, *out)};
}

df_vector read_weight(call *self, PyObject *object) {
    if (object == Py_None) {
        return (df_vector){0};
    }
    return (df_vector){address_of(self, object), (df_dtype)element_of(self, object)};
}

void call_reserve_workspace(call *self, size_t bytes) {
    if (self->failed || bytes == 0) {
        return;
    }
    PyObject *size = checked(self, PyLong_FromSize_t(bytes));
    PyObject *workspace = hold(self, method(self, self->runtime, names.workspace, size));
    Py_XDECREF(size);
    self->context.workspace = address_of(self, workspace);
    self->context.workspace_bytes = bytes;
}

/* ---- Integers -------------------------------------------------------------------------------- */

/* Reads a packed array. Anything else goes through the Runtime method `converter` first. */
static const void *read_array(call *self, const char *name, PyObject *object, element wanted,
                              PyObject *converter, int64_t *count) {
    if (self->failed || object == Py_None) {
        return NULL;
    }
    extent expected = {1, {*count}};
    tensor view = {.element = OTHER_ELEMENT};
    if (is_tensor(object)) {
        view = read_tensor(self, name, object, READ, expected);
    }
    if (!self->failed && (view.element != wanted || view.stride[0] > 1)) {
        PyObject *convert = attribute(self, self->runtime, converter);
        object = convert ? hold(self, PyObject_CallFunction(convert, "sO", name, object)) : NULL;
        Py_XDECREF(convert);
        view = read_tensor(self, name, object, READ, expected);
    }
    *count = view.size[0];
    return view.data;
}

const int32_t *read_indices(call *self, const char *name, PyObject *object, int64_t *count) {
    return read_array(self, name, object, INT32, names.indices, count);
}

const uint8_t *read_flags(call *self, const char *name, PyObject *object, int64_t count) {
    return read_array(self, name, object, BOOL, names.flags, &count);
}

int32_t narrow_count(call *self, const char *name, int64_t count) {
    if (count < INT32_MIN || count > INT32_MAX) {
        call_fail(self, PyExc_ValueError, "%s does not fit in 32 bits", name);
    }
    return (int32_t)count;
}

int32_t read_int32(call *self, const char *name, PyObject *object) {
    if (!PyIndex_Check(object)) {
        call_fail(self, PyExc_TypeError, "%s must be an int, not %S", name, Py_TYPE(object));
    }
    if (self->failed) {
        return 0;
    }
    Py_ssize_t value = PyNumber_AsSsize_t(object, NULL);
    self->failed = value == -1 && PyErr_Occurred();
    return narrow_count(self, name, value);
}
