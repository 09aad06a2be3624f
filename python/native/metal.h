/* Passes the library's Metal dispatches to a deltafold._mps.MpsRuntime. */
#ifndef DF_PYTHON_METAL_H
#define DF_PYTHON_METAL_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "deltafold_metal.h"

/* Valid until this thread asks for another. A refused dispatch leaves its exception set. */
df_metal_encoder *metal_encoder_for(PyObject *runtime, int32_t cores);

#endif
