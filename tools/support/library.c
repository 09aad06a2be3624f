#define TOOLS_CALLS_DIRECTLY
#include "support/runtime.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define MEMBER(Result, name, parameters, arguments) __typeof__(df_##name) *(name);
struct Library {
    FOR_EACH_CALL(MEMBER)
};

#define LINKED(Result, name, parameters, arguments) df_##name,
static const Library linked = {FOR_EACH_CALL(LINKED)};

static _Thread_local const Library *current = &linked;

void use_library(const Library *library) { current = library ? library : &linked; }

#define DEFINE_ROUTED(Result, name, parameters, arguments)                                         \
    Result routed_##name parameters { return current->name arguments; }
FOR_EACH_CALL(DEFINE_ROUTED)

static void *find(void *handle, const char *path, const char *name) {
    void *symbol = dlsym(handle, name);
    if (!symbol) {
        fatal("%s is not a deltafold library that this command can use: it has no %s", path, name);
    }
    return symbol;
}

#define FIND(name) (__typeof__(df_##name) *)find(handle, path, "df_" #name)
#define FOUND(Result, name, parameters, arguments) FIND(name),

/* It is never unloaded, since its threads may outlive its last call. */
const Library *load_library(const char *path) {
    /* Given a bare name, dlopen would search the system's folders. */
    char absolute[PATH_MAX];
    if (!realpath(path, absolute)) {
        fatal("%s: %s", path, strerror(errno));
    }
    void *handle = dlopen(absolute, RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
        fatal("%s is not a deltafold library: %s", path, dlerror());
    }
    const int32_t version = (FIND(abi_version))();
    if (version != DF_ABI_VERSION) {
        fatal("%s has ABI version %d; this command needs %d", path, version, DF_ABI_VERSION);
    }
    Library *library = new_bytes(sizeof *library);
    *library = (Library){FOR_EACH_CALL(FOUND)};
    return library;
}
